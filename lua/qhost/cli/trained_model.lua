-- What `qhost eval` and `qhost chat` share: a model, perhaps with an adapter, prompted as it was in training.
local files = require "qhost.files"
local json = require "qhost.json"
local launch = require "qhost.launch"
local model = require "qhost.model"
local progress = require "qhost.progress"
local setting = require "qhost.setting"
local today = require "qhost.today"
local usage = require "qhost.usage"

local trained_model = {}

---@param own table<string, any> a command's further settings
---@return table<string, any>
function trained_model.settings(own)
  own.adapter =
    setting.new(false, { type = "string", help = "a PEFT folder, such as runs/grpo_text/adapter" })
  own.quantize = setting.new(false, { choices = { "nvfp4" }, help = "by default, as the adapter's base was" })
  own.system =
    setting.new(false, { type = "string", help = "a system message; by default, the adapter's run's" })
  own.template_variables = setting.new(
    false,
    { type = "table", help = "such as enable_thinking=false; by default, the adapter's run's" }
  )
  own.max_tokens = setting.new(1024, { type = "integer", min = 1, help = "of a completion" })
  own.temperature = setting.new(1, { min = 0 })
  own.top_p = setting.new(1, { min = 0, max = 1 })
  own.seed = setting.new(0, { type = "integer" })
  return own
end

---If the adapter is in a run's folder, takes that run's prompt settings and its date for the chat template.
---@param cfg table<string, any>
local function adopt_run_settings(cfg)
  for _, folder in ipairs { cfg.adapter .. "/..", cfg.adapter .. "/../.." } do
    if files.exists(folder .. "/metrics.jsonl") and files.exists(folder .. "/config.json") then
      local trained = json.read(folder .. "/config.json")
      for _, key in ipairs { "chat", "system", "template_variables" } do
        local own = rawget(cfg, key)
        if own ~= nil and trained[key] ~= nil and trained[key] ~= own and not launch.overrides[key] then
          cfg[key] = trained[key]
          progress.sayf("%s=%s, as in the adapter's run", key, json.encode(cfg[key]))
        end
      end
      if trained.chat == false and rawget(cfg, "chat") == nil then
        progress.say "warning: the adapter's run had chat=false, so it wasn't trained on the chat template"
      end
      return today.freeze(folder)
    end
  end
end

---@param name string the model's
---@param cfg table<string, any>
---@return qhost.Policy|qhost.Model sampler
---@return qhost.Model base which has a tokenizer
function trained_model.load(name, cfg)
  if files.exists(name .. "/adapter_config.json") and not files.exists(name .. "/config.json") then
    local trained_on = json.read(name .. "/adapter_config.json").base_model_name_or_path
    usage.fail(
      "%s is an adapter; give its model first, as in %s adapter=%s",
      name,
      type(trained_on) == "string" and trained_on or "MODEL",
      name
    )
  end
  if cfg.adapter then adopt_run_settings(cfg) end
  local base = model.load(name, { quantize = cfg.quantize, adapter = cfg.adapter })
  if not base.tokenizer then error(name .. " has no tokenizer", 0) end
  return cfg.adapter and base:lora { from = cfg.adapter } or base, base
end

return trained_model
