-- How an adapter's base was quantized as it loaded. The adapter has learnt around that rounding, so it is part
-- of the adapter's meaning, and its config records it.
local fail = require "qhost.fail"
local files = require "qhost.files"
local json = require "qhost.json"
local launch = require "qhost.launch"
local options = require "qhost.options"
local progress = require "qhost.progress"

local base_record = {}

---The field of adapter_config.json. PEFT warns that it doesn't know it, and loads the rest.
base_record.FIELD = "qhost_base_quantization"

---@alias qhost.BaseRecord { quantize: "nvfp4", modules?: string|string[] } q.load's options

local SCHEMA = {
  quantize = { type = "string", choices = { "nvfp4" }, required = true },
  modules = { type = "string|table" },
}

---@param adapter string a PEFT folder
---@return qhost.BaseRecord? record nil if the base was loaded as it is stored
function base_record.read(adapter)
  local path = adapter .. "/adapter_config.json"
  if not files.exists(path) then
    local hint = files.is_folder(adapter .. "/adapter") and "; a run's is in its folder adapter/" or ""
    fail("there is no adapter in '%s': it has no adapter_config.json%s", adapter, hint)
  end
  local config = json.read(path)
  local record = json.is_object(config) and config[base_record.FIELD] or nil
  return record and options.check(("%s: %s"):format(path, base_record.FIELD), record, SCHEMA)
end

---The record that q.load should follow: none if the caller asks for a quantization, or the user for none.
---@param o { adapter?: string|false, quantize?: string|false }
---@return qhost.BaseRecord?
function base_record.to_follow(o)
  local record = o.adapter and base_record.read(o.adapter)
  return not (o.quantize or launch.overrides.quantize) and record or nil
end

---Warns if `model` isn't quantized as the adapter's base was.
---@param adapter string
---@param model qhost.Model
function base_record.compare(adapter, model)
  local record, own = base_record.read(adapter), model._base_record
  if not record or model._is_stored_nvfp4 or json.encode(record) == json.encode(own) then return end
  local message =
    "warning: %s was trained on a base loaded with %s, and this one %s, so its log-probs will differ"
  progress.sayf(
    message,
    adapter,
    json.encode(record),
    own and "has " .. json.encode(own) or "isn't quantized"
  )
end

return base_record
