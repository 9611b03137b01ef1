-- The pieces of a loss. Each takes and returns vectors, so the recipe still chooses how to reduce them.
local options = require "qhost.options"
local vector = require "qhost.vector"

local objectives = {}

---@param caller string
---@param name string
---@param value any
local function check_vector(caller, name, value)
  if not vector.is(value) then
    error(("q.rl.%s: %s must be a vector of the loss, got %s"):format(caller, name, type(value)), 3)
  end
end

---PPO's loss. It has no gradient where the ratio has already moved far enough in the advantage's direction.
---@param ratio qhost.Vector
---@param advantage qhost.Operand
---@param low? number the ratio is clipped to [1 - low, 1 + high]; by default 0.2
---@param high? number by default `low`
---@return qhost.Vector
function objectives.clipped(ratio, advantage, low, high)
  check_vector("clipped", "the ratio", ratio)
  low = low or 0.2
  return -(ratio * advantage):min(ratio:clamp(1 - low, 1 + (high or low)) * advantage)
end

---@type table<string, fun(d: qhost.Vector): qhost.Vector>
local ESTIMATORS = {
  k1 = function(d) return d end,
  k2 = function(d) return d * d / 2 end,
  k3 = function(d) return (-d):exp() + d - 1 end,
}

---Estimates KL(policy || reference) at each token.
---@param logp qhost.Vector
---@param ref_logp qhost.Vector
---@param estimator? "k1"|"k2"|"k3" by default k3
---@return qhost.Vector
function objectives.kl(logp, ref_logp, estimator)
  check_vector("kl", "logp", logp)
  local estimate = ESTIMATORS[estimator or "k3"]
  if not estimate then error(("q.rl.kl: the estimator is k1, k2 or k3, not '%s'"):format(estimator), 2) end
  return estimate(logp - ref_logp)
end

local IMPORTANCE = {
  mode = { type = "string", choices = { "truncate", "mask" }, default = "truncate" },
  low = { type = "number", min = 0, default = 0 },
  high = { type = "number", min = 0, default = 2 },
}

---Weights, with no gradient, that correct for a sampler whose policy differs from the trainer's.
---@param log_ratio qhost.Vector the trainer's log-probs less the sampler's, by token or by sequence
---@param opts? { mode?: "truncate"|"mask", low?: number, high?: number } beyond a bound, the bound or 0
---@return qhost.Vector
function objectives.importance(log_ratio, opts)
  check_vector("importance", "the log-ratio", log_ratio)
  local o = options.check("q.rl.importance", opts, IMPORTANCE)
  if o.low > o.high then error("q.rl.importance: 'low' is above 'high'", 2) end
  local weight = log_ratio:detach():exp()
  local bounded = weight:max(o.low):min(o.high) -- a clamp would count in clip_fraction
  return o.mode == "mask" and bounded * bounded:eq(weight) or bounded
end

return objectives
