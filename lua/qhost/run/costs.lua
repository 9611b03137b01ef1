-- A callback that adds each step's time by phase, the memory in use and the gain from speculation to its metrics.
local engine = require "qhost.model.engine"
local phases = require "qhost.phases"

---@param value number
---@return number
local function rounded(value) return math.floor(value * 1e6 + 0.5) / 1e6 end

---@return number? gib what this process has resident
local function host_memory()
  local file = io.open "/proc/self/status"
  if not file then return nil end
  local kib = tonumber((file:read "*a" or ""):match "VmRSS:%s*(%d+)")
  file:close()
  return kib and rounded(kib / 2 ^ 20)
end

---@param model? qhost.Model
---@return table<string, number>
local function memory(model)
  local held = model and model.memory and model:memory()
  return {
    device = held and rounded(held.held_gib),
    device_peak = held and rounded(held.peak_gib),
    host = host_memory(),
  }
end

---@param context qhost.RunContext
---@return qhost.Callback
return function(context)
  local in_step, since_last_step, tokens_per_decode
  return {
    step_beginning = function()
      in_step, tokens_per_decode = phases.watch(), engine.watch_speculation()
    end,
    step_ending = function(metrics)
      local spent, other = in_step(), metrics.seconds
      for name, seconds in pairs(spent) do
        spent[name], other = rounded(seconds), other - seconds
      end
      spent.other = rounded(math.max(other, 0))
      -- A step is recorded before it is saved, so the next one reports the save.
      local saving = since_last_step and since_last_step().checkpoint
      spent.checkpoint, since_last_step = saving and rounded(saving), phases.watch()
      if metrics.phase_seconds == nil then metrics.phase_seconds = spent end
      if metrics.tokens_per_decode == nil then metrics.tokens_per_decode = tokens_per_decode() end
      if metrics.memory_gib == nil then metrics.memory_gib = memory(context.policy.model) end
    end,
  }
end
