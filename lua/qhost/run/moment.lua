-- The state that checkpoints hold without run:keep: math.random, the samplers' seeds, and assignments to the config.
--
-- A resumed recipe runs again from its top, and may draw numbers or assign settings on the way. So this state
-- comes back only when the recipe reaches the place where the checkpoint was made.
local internals = require "qhost.model.internals"
local json = require "qhost.json"
local plain = require "qhost.run.plain"
local progress = require "qhost.progress"
local system = require "qhost.native.system"
local tables = require "qhost.tables"

local moment = {}

---@class qhost.Moment
---@field once? string the run:once that it follows; without one, it is in the loop over the steps
---@field math_random string
---@field sample_calls { policy?: integer, model?: integer }
---@field edits table<string, any> the settings that differ from those at the start

---@param policy table
---@return table<string, qhost.Sampler>
local function samplers_of(policy)
  return {
    policy = internals.sampler(policy),
    model = type(policy.model) == "table" and internals.sampler(policy.model) or nil,
  }
end

---@param value any
---@return string? text nil unless it is plain data
local function text_of(value)
  if type(value) == "table" and getmetatable(value) then return nil end
  local ok, packed = pcall(plain.pack, value)
  return ok and json.encode(packed) or nil
end

---What to compare the config with later on.
---@param config table<string, any>
---@return table<string, string>
function moment.baseline(config)
  local texts = {}
  for key, value in pairs(config) do
    texts[key] = text_of(value)
  end
  return texts
end

---@param policy table
---@param config table<string, any>
---@param baseline table<string, string>
---@param once? string
---@return qhost.Moment
function moment.capture(policy, config, baseline, once)
  local now = { once = once, math_random = system.random_state(), sample_calls = {}, edits = {} }
  for name, sampler in pairs(samplers_of(policy)) do
    now.sample_calls[name] = sampler.calls
  end
  for key, text in pairs(moment.baseline(config)) do
    if text ~= baseline[key] then now.edits[key] = config[key] end
  end
  return now
end

---The state to restore. A setting that this start's command line changes wins over what code had assigned to it.
---@param saved qhost.Checkpoint
---@param config table<string, any>
---@return qhost.Moment?
function moment.to_resume(saved, config)
  local edits = saved.moment and saved.moment.edits or {}
  for key in pairs(edits) do
    if json.encode(saved.config[key]) ~= json.encode(config[key]) then edits[key] = nil end
  end
  for _, key in ipairs(tables.sorted_keys(edits)) do
    progress.sayf("%s goes on as %s, which the run had set", key, text_of(edits[key]))
  end
  return saved.moment
end

---@param saved qhost.Moment
---@param policy table
---@param config table<string, any>
function moment.restore(saved, policy, config)
  system.set_random_state(saved.math_random)
  for name, sampler in pairs(samplers_of(policy)) do
    sampler.calls = saved.sample_calls[name] or sampler.calls
  end
  for key, value in pairs(saved.edits) do
    rawset(config, key, value)
  end
end

return moment
