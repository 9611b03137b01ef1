-- Finding and loading a frozen model.
local base_record = require "qhost.model.base_record"
local bases = require "qhost.model.bases"
local builtin = require "qhost.model.builtin"
local common_settings = require "qhost.common_settings"
local declare = require "qhost.model.declare"
local fail = require "qhost.fail"
local files = require "qhost.files"
local hub = require "qhost.hub"
local inference = require "qhost.model.inference"
local json = require "qhost.json"
local launch = require "qhost.launch"
local modules = require "qhost.model.modules"
local options = require "qhost.options"
local policy = require "qhost.model.policy"
local progress = require "qhost.progress"
local quantization = require "qhost.model.quantization"
local quantize = require "qhost.model.quantize"
local ranks = require "qhost.ranks"
local tokenizer = require "qhost.tokenizer"

local model = {}

local GIB = 2 ^ 30

---@class qhost.Model
---@field name string as it was given to q.load
---@field folder string
---@field device "cpu"|"cuda"
---@field exact boolean whether sampled log-probs equal the trainer's bit for bit
---@field vocab_size integer
---@field parallel { tp: integer, ep: integer, etp: integer }
---@field tokenizer? qhost.Tokenizer
---@internal
---@field family? string the user's own family file, if it was loaded with one
---@field _handle qhost.ModelHandle
---@field _shared_tokenizer? qhost.TokenizerHandle one that every rank has
---@field _quantized? integer the modules that were quantized as it loaded
---@field _base_record? qhost.BaseRecord how
---@field _is_stored_nvfp4? boolean
---@field _input_scale? string set in W4A4
---@field _stop_ids integer[]
---@field _sampler qhost.Sampler
local Model = {}
Model.__index = Model

---@class qhost.LoadOptions
---@field family? string a Lua file that describes the model, for an architecture that qhost doesn't know
---@field quantize? "nvfp4"|false
---@field modules? string|string[] what to quantize
---@field adapter? string|false a PEFT folder that will be used: the model is quantized as that one's base was
---@field max_memory_gib? number
---@field exact? boolean
---@field mtp? boolean false leaves out the MTP layer, which only drafts tokens
---@field activations? "nvfp4"|false quantizes the inputs of NVFP4 matrices, as Blackwell serves them
---@field input_scale? "checkpoint"|"dynamic" their tensor scale
---@field parallel? { tp?: integer, ep?: integer, etp?: integer, kv?: integer }

local LOAD_OPTIONS = {
  family = { type = "string" },
  quantize = { type = "string|boolean", choices = { "nvfp4" } },
  modules = { type = "string|table" },
  adapter = { type = "string|boolean" },
  max_memory_gib = { type = "number", min = 0, max = 2 ^ 20 },
  exact = { type = "boolean" },
  mtp = { type = "boolean" },
  activations = { type = "string|boolean", choices = { "nvfp4" } },
  input_scale = { type = "string", choices = { "checkpoint", "dynamic" } },
  parallel = { type = "table" },
}

---@param opts? qhost.LoadOptions
---@return table<string, any>
local function check_options(opts)
  local o = options.check("q.load", opts, LOAD_OPTIONS)
  for _, key in ipairs { "family", "exact", "activations", "input_scale", "max_memory_gib" } do
    if o[key] == nil then o[key] = common_settings.get(key) end
  end
  if o.activations == true then fail "q.load: option 'activations' must be \"nvfp4\" or false" end
  if o.input_scale and not o.activations then
    fail "q.load: option 'input_scale' needs activations = \"nvfp4\""
  end
  if o.quantize == true then fail "q.load: option 'quantize' must be \"nvfp4\" or false" end
  if o.modules and not o.quantize then fail "q.load: option 'modules' needs quantize = \"nvfp4\"" end
  return o
end

---@param parallel? table<string, integer> nil leaves the layout to qhost
---@param device? string
---@return qhost.Placement
function model.placement(parallel, device)
  local size = { type = "integer", min = 1, default = 1 }
  local placement = options.check(
    "parallel",
    parallel,
    { tp = size, ep = size, etp = size, kv = { type = "integer", min = 1, default = 0 } }
  )
  placement.tp, placement.device, placement.memory_limit, placement.stand_in_ranks =
    parallel and placement.tp or 0, device, 0, 0
  return placement
end

---@param name any a folder, a hub id or builtin:NAME
---@param only? qhost.ModelPart
---@param check? fun(folder: string) may refuse a hub's model, by its configs, before its weights are fetched
---@return string folder
---@return boolean has_weights false for a built-in model whose weights are drawn on the device
function model.locate(name, only, check)
  if type(name) ~= "string" then error("a model is named by a string, got " .. type(name), 0) end
  if name:find "^builtin:" then
    return ranks.on_each_node("qhost.model.builtin", "make", name:match ":(.*)")
  end
  if files.is_folder(name) then return name, true end
  if files.exists(name) then fail("the model %s is a file; give its folder", name) end
  if hub.is_id(name) then return hub.download(name, only, check), true end
  fail("there is no model '%s': it is neither a folder, a hub id (owner/name) nor builtin:NAME", name)
end

---The ids that end a completion, by the model's two configs.
---@param folder string
---@return integer[]
local function read_stop_ids(folder)
  local ids = {}
  for _, path in ipairs { folder .. "/config.json", folder .. "/generation_config.json" } do
    local config = json.read_object(path)
    local given = config.eos_token_id
    if (given or json.null) == json.null and json.is_object(config.text_config) then
      given = config.text_config.eos_token_id
    end
    if given == nil or given == json.null then given = {} end
    for _, id in ipairs(type(given) == "table" and given or { given }) do
      options.check(path, { eos_token_id = id }, { eos_token_id = { type = "integer", min = 0 } })
      ids[#ids + 1] = id
    end
  end
  return ids
end

---A model's tokenizer, without fetching or loading its weights.
---@param name string
---@return qhost.Tokenizer?
function model.load_tokenizer(name)
  local folder = model.locate(name, "tokenizer")
  return tokenizer.load(folder, read_stop_ids(folder))
end

---The Lua object for a loaded native model, with no tokenizer.
---@param handle qhost.ModelHandle
---@param name string
---@param folder string
---@return qhost.Model
function model.wrap(handle, name, folder)
  local facts = handle:describe()
  return setmetatable({
    name = name,
    folder = folder,
    device = facts.device,
    exact = facts.exact,
    vocab_size = facts.vocabulary,
    parallel = { tp = facts.tp, ep = facts.ep, etp = facts.etp },
    _handle = handle,
    _stop_ids = {},
    _sampler = inference.sampler(handle, nil, 0),
  }, Model)
end

---@param handle qhost.ModelHandle
---@param o table<string, any> q.load's options
---@return integer[] numbers of the modules to quantize
local function to_quantize(handle, o) return modules.to_quantize("modules", handle:modules(), o.modules) end

---Goes through loading as far as the configs allow, which ends with taking the weights' memory on every rank.
---@param folder string
---@param o table<string, any> q.load's options
---@param placement qhost.Placement
local function check_before_download(folder, o, placement)
  local handle, declared = declare(folder, { family = o.family, on_every_rank = true })
  local nvfp4 = quantization.nvfp4_modules(
    declared.quantization,
    handle:modules(),
    o.quantize and to_quantize(handle, o) or {}
  )
  local trial = json.copy(placement)
  trial.only_allocate, trial.input_scale = true, placement.input_scale and "dynamic"
  collectgarbage()
  handle:load(builtin.SEED, nvfp4, trial)
  handle:close()
end

---Loads a frozen model.
---@param name string a Hugging Face folder, a hub id or builtin:NAME
---@param opts? qhost.LoadOptions
---@return qhost.Model
function model.load(name, opts)
  local o = check_options(opts)
  local followed = base_record.to_follow(o)
  if followed then
    o.quantize, o.modules = followed.quantize, followed.modules
  end
  o.adapter = nil -- the same base serves any adapter
  local placement = model.placement(o.parallel or launch.parallel, launch.device)
  placement.memory_limit = math.ceil(o.max_memory_gib * GIB)
  placement.mtp = o.mtp ~= false
  placement.exact, placement.input_scale = o.exact, o.activations and (o.input_scale or "auto") or nil
  local key = json.encode { name, o, o.family and files.digest(o.family, "sha256") }
  local loaded = bases.take(key)
  if loaded then return loaded end
  local folder, has_weights = model.locate(
    name,
    nil,
    function(configs) check_before_download(configs, o, placement) end
  )
  local handle, declared = declare(folder, { family = o.family, on_every_rank = true })
  local is_stored_nvfp4 = declared.quantization.has_nvfp4 or not has_weights
  if followed and is_stored_nvfp4 then
    o.quantize, o.modules = nil, nil
  elseif followed then
    progress.say "quantize=nvfp4, as the adapter's base was"
  end
  local stop_ids = read_stop_ids(folder)
  local text = tokenizer.load(folder, stop_ids)
  local quantized = (o.quantize or not has_weights) and to_quantize(handle, o) or {}
  collectgarbage() -- the collector doesn't see the device memory behind a dropped model
  handle:load(has_weights and folder or builtin.SEED, quantized, placement)

  local self = model.wrap(handle, name, folder)
  self.tokenizer, self._quantized, self._input_scale = text, #quantized, placement.input_scale
  self.family, self._is_stored_nvfp4 = o.family, is_stored_nvfp4
  self._base_record = o.quantize and { quantize = o.quantize, modules = o.modules } or nil
  for _, id in ipairs(text and text.stop_ids or stop_ids) do
    if id < self.vocab_size then table.insert(self._stop_ids, id) end
  end
  bases.add(self, key)
  return self
end

---`qhost quantize`.
---@param name string
---@param folder string
---@param opts qhost.QuantizeOptions
function model.quantize(name, folder, opts)
  if name:find "^builtin:" and not name:find "bf16$" then error(name .. " is quantized already", 0) end
  local source = model.locate(name, nil, function(configs) quantize.check(configs, opts):close() end)
  quantize.copy(source, folder, opts)
end

---@param self any
---@param method string
local function check_self(self, method) options.check_self(self, Model, "model", method) end

---A policy: this model with a new adapter, or with one from a folder.
---@param opts? qhost.LoraOptions
---@return qhost.Policy
function Model:lora(opts)
  check_self(self, "lora")
  return policy.new(self, opts)
end

---Each token's log-prob and entropy, given those before it. Entry 1 is 0.
---@param batch qhost.Sequence[]
---@return qhost.Score[]
function Model:score(batch)
  check_self(self, "score")
  return inference.score(self, nil, batch)
end

---Completes each prompt, a list of token ids. A sequence holds the prompt too, and masks only the completion.
---@param prompts integer[][]
---@param opts? qhost.SampleOptions
---@return qhost.Sequence[][] groups `n` sequences for each prompt
function Model:sample(prompts, opts)
  check_self(self, "sample")
  return inference.sample(self, self._sampler, prompts, opts)
end

---The device memory that the base weights take, and that the model and its adapters hold now and at most.
---@return { base_gib: number, held_gib: number, peak_gib: number }
function Model:memory()
  check_self(self, "memory")
  local facts = self._handle:describe()
  return {
    base_gib = facts.base_bytes / GIB,
    held_gib = facts.held_bytes / GIB,
    peak_gib = facts.peak_bytes / GIB,
  }
end

---Frees the weights once the model's policies are closed too, rather than when all are collected.
function Model:close()
  check_self(self, "close")
  self._sampler.engine:close()
  self._handle:close()
end

return model
