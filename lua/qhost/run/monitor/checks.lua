-- The signs of a collapse, and the warning for each.
local json = require "qhost.json"

---What the monitor remembers. It is plain data, so checkpoints hold it.
---@class qhost.MonitorState
---@field streaks table<string, integer> by kind: for how many steps in a row its sign has shown
---@field warned table<string, integer> by kind: the step of its last warning
---@field best? { reward: number, step: integer }
---@field last_reward? number

---@class qhost.MonitorLimits
---@field patience integer
---@field zero_variance_groups number
---@field regularizer_share number

---@class qhost.Check
---@field kind string
---@field shows fun(m: table<string, number>, limits: qhost.MonitorLimits, state: qhost.MonitorState): boolean
---@field message fun(m: table<string, any>, steps: integer, state: qhost.MonitorState): string
---@field patience? fun(m: table<string, number>, limits: qhost.MonitorLimits): integer

---Means of a few right and wrong answers repeat by chance, so a reward that still has a spread gets this long.
local FROZEN_STEPS = 10

---@param m table<string, any>
---@param state qhost.MonitorState
---@return string
local function against_best(m, state)
  local best = state.best
  if not best or best.reward - m.reward_mean <= 0.01 * math.abs(best.reward) then
    return ", as high as it has been"
  end
  return (", down from %.4g at step %d"):format(best.reward, best.step)
end

---@param m table<string, any>
---@return string
local function likely_cause(m)
  if not m.distinct_completions then return "" end
  local entropy = m.entropy and (", at entropy %.3g"):format(m.entropy) or ""
  local cause = m.distinct_completions < 1.5 and "the policy repeats itself"
    or "they differ, but the reward doesn't tell them apart"
  local cut = (m.truncation_rate or 0) > 0.5 and ("; %.0f%% reach max_tokens"):format(100 * m.truncation_rate)
    or ""
  return (" Distinct completions a group: %.1f%s, so %s%s."):format(
    m.distinct_completions,
    entropy,
    cause,
    cut
  )
end

---@type qhost.Check[]
return {
  {
    kind = "degenerate_groups",
    shows = function(m, limits) return (m.zero_variance_groups or -1) >= limits.zero_variance_groups end,
    message = function(m, steps, state)
      local text =
        "groups have degenerated for %d steps: in %.0f%% of them every attempt earns the same, so their advantages are 0.%s%s"
      local reward = m.reward_mean
        and (" The mean reward is %.4g%s."):format(m.reward_mean, against_best(m, state))
      return text:format(steps, 100 * m.zero_variance_groups, likely_cause(m), reward or "")
    end,
  },
  {
    kind = "frozen_reward",
    shows = function(m, _, state)
      local now, last = m.reward_mean, state.last_reward
      return now ~= nil and last ~= nil and math.abs(now - last) <= 1e-9 * math.abs(last)
    end,
    patience = function(m, limits)
      local has_spread = (m.reward_std or 1) > 1e-9 * math.abs(m.reward_mean)
      return has_spread and math.max(limits.patience, FROZEN_STEPS - 1) or limits.patience
    end,
    message = function(m, steps, state)
      local text = "the reward has frozen: its mean has been %.4g for %d steps%s."
      return text:format(m.reward_mean, steps + 1, against_best(m, state))
    end,
  },
  {
    kind = "regularizer_dominates",
    shows = function(m, limits) return (m.regularizer_share or -1) > limits.regularizer_share end,
    message = function(m, steps)
      local shares = {}
      for i, name in ipairs(json.keys(m.gradient_shares or {})) do
        shares[i] = ("%s %.0f%%"):format(name, 100 * m.gradient_shares[name])
      end
      local text =
        "regularizers have dominated for %d steps: terms that ignore the reward make %.0f%% of the gradient at the logits (%s)."
      return text:format(steps, 100 * m.regularizer_share, table.concat(shares, ", "))
    end,
  },
  {
    kind = "empty_batch",
    shows = function(m, _, state)
      return m.sequences == 0 and not m.zero_variance_groups and state.best ~= nil
    end,
    message = function(_, steps)
      return ("the batch has been empty for %d steps, as when every group is dropped for its equal rewards."):format(
        steps
      )
    end,
  },
}
