-- Groups of attempts at one problem: their advantages, their statistics, and dynamic sampling.
local fail = require "qhost.fail"
local is_finite = require "qhost.is_finite"
local options = require "qhost.options"
local progress = require "qhost.progress"
local tables = require "qhost.tables"

local groups = {}

---A member of a group: a sequence with a reward, or an episode, whose turns are sequences.
---@class qhost.Rollout
---@field reward number
---@field turns? table[]
---@field [string] any

---@alias qhost.Group qhost.Rollout[]

local EPSILON = 1e-6

---The mean of the rewards, and their standard deviation with Bessel's correction.
---@param caller string
---@param group qhost.Group
---@param number? integer the group's, for a message
---@return number mean, number std
local function moments(caller, group, number)
  local sum, squares = 0, 0
  for index, member in ipairs(group) do
    local reward = member.reward
    if not is_finite(reward) then
      local shown = type(reward) == "string" and "a string" or tostring(reward)
      local place = number and ("%d of group %d"):format(index, number) or index
      fail("q.rl.%s: the reward of member %s is %s, not a finite number", caller, place, shown)
    end
    sum = sum + reward
  end
  if #group < 2 then return sum, 0 end
  for _, member in ipairs(group) do
    squares = squares + (member.reward - sum / #group) ^ 2
  end
  return sum / #group, math.sqrt(squares / (#group - 1))
end

---Whether the rewards differ by more than rounding. If they don't, the group teaches nothing.
---@param group qhost.Group
---@return boolean
function groups.has_variance(group)
  local mean, std = moments("has_variance", group)
  return std > 1e-12 * math.abs(mean)
end

local ADVANTAGES = {
  normalize = { type = "boolean", default = true },
  leave_one_out = { type = "boolean", default = false },
  skip_truncated = { type = "boolean", default = false },
}

---@class qhost.AdvantageOptions
---@field normalize? boolean false leaves out the division by the standard deviation
---@field leave_one_out? boolean the baseline is the mean of the other attempts
---@field skip_truncated? boolean a sample that reached max_tokens counts in the baseline, but isn't appended

---Gives each sequence of the group its `advantage`, and appends it to `batch`.
---@param group qhost.Group
---@param batch? table[]
---@param opts? qhost.AdvantageOptions
---@return table[] batch
function groups.add_advantages(group, batch, opts)
  local o = options.check("q.rl.add_advantages", opts, ADVANTAGES)
  local mean, std = moments("add_advantages", group)
  local scale = not groups.has_variance(group) and 0 or o.normalize and 1 / (std + EPSILON) or 1
  if o.leave_one_out and #group > 1 then scale = scale * #group / (#group - 1) end
  batch = batch or {}
  for _, member in ipairs(group) do
    for _, sequence in ipairs(member.turns or { member }) do
      sequence.advantage = (member.reward - mean) * scale
      if not (o.skip_truncated and member.finish == "length") then batch[#batch + 1] = sequence end
    end
  end
  return batch
end

---@class qhost.RewardStats
---@field reward_mean number
---@field reward_std number
---@field zero_variance_groups number a share
---@field reward_terms? table<string, number> the mean of each of q.reward's terms, before its weight
---@field tool_calls? number an agent's, in an episode
---@field tool_failure_rate? number the share of them that were malformed or raised an error
---@field reward_failures? table<string, number> the share of samples that got a term's fallback

---@param members qhost.Rollout[]
---@param field string of numbers by name
---@return table<string, number>? means nil if no member has the field
local function means_by_name(members, field)
  local sums, counts = {}, {}
  for _, member in ipairs(members) do
    for name, value in pairs(type(member[field]) == "table" and member[field] or {}) do
      if type(value) == "number" then
        sums[name], counts[name] = (sums[name] or 0) + value, (counts[name] or 0) + 1
      end
    end
  end
  for name, sum in pairs(sums) do
    sums[name] = sum / counts[name]
  end
  return next(sums) and sums or nil
end

---The answer that each scored member was held against, for the report. It is no field of the member, whose
---names are the recipe's to choose.
---@type table<qhost.Rollout, string>
groups.references = setmetatable({}, { __mode = "k" })

local MAX_DESCRIBED = 8

---The latest results of reward_stats, newest first.
---@type { stats: qhost.RewardStats, list: qhost.Group[] }[]
local described = {}

---The groups for which reward_stats returned this table. A copy of it is recognized by its mean and std.
---@param values table<string, any>
---@return qhost.Group[]?
function groups.described_by(values)
  local alike
  for _, each in ipairs(described) do
    if each.stats == values then return each.list end
    local is_alike = each.stats.reward_mean == values.reward_mean
      and each.stats.reward_std == (values.reward_std or each.stats.reward_std)
    alike = alike or is_alike and each.list
  end
  return alike or nil
end

---Lets the step's samples be collected.
function groups.forget_described() described = {} end

---@param stats qhost.RewardStats
---@param members qhost.Rollout[]
local function add_tool_use(stats, members)
  local calls, failures = 0, 0
  for _, member in ipairs(members) do
    if type(member.tool_failures) ~= "number" or type(member.tool_calls) ~= "number" then return end
    calls, failures = calls + member.tool_calls, failures + member.tool_failures
  end
  if #members > 0 then
    stats.tool_calls, stats.tool_failure_rate = calls / #members, failures / math.max(calls, 1)
  end
end

---The metrics of these groups' rewards. Logging them also shows the samples to the collapse monitor.
---@param list qhost.Group[]
---@return qhost.RewardStats
function groups.reward_stats(list)
  local members, flat = {}, 0
  for number, group in ipairs(list) do
    moments("reward_stats", group, number)
    flat = flat + (groups.has_variance(group) and 0 or 1)
    tables.extend(members, group)
  end
  local mean, std = moments("reward_stats", members)
  local stats = { reward_mean = mean, reward_std = std, zero_variance_groups = flat / math.max(#list, 1) }
  stats.reward_terms = means_by_name(members, "reward_terms")
  add_tool_use(stats, members)
  stats.reward_failures = means_by_name(members, "reward_failures")
  table.insert(described, 1, { stats = stats, list = list })
  described[MAX_DESCRIBED + 1] = nil
  return stats
end

local DYNAMIC_SAMPLING = {
  groups = { type = "integer", min = 1, required = true },
  max_rounds = { type = "integer", min = 1, default = 3 },
}

---DAPO's dynamic sampling: draws groups until enough of them have variance, or the rounds run out.
---If none has any, one flat group is kept, so that the step still runs and is measured.
---@param draw fun(count: integer): qhost.Group[]
---@param opts { groups: integer, max_rounds?: integer }
---@return qhost.Group[] kept, qhost.Group[] drawn
function groups.dynamic_sampling(draw, opts)
  local o = options.check("q.rl.dynamic_sampling", opts, DYNAMIC_SAMPLING)
  local kept, drawn = {}, {}
  for _ = 1, o.max_rounds do
    -- As many as should fill the gap, at the rate of success so far.
    local count = math.min(o.groups, math.ceil((o.groups - #kept) * (#drawn + 1) / (#kept + 1)))
    for _, group in ipairs(draw(count)) do
      drawn[#drawn + 1] = group
      moments("dynamic_sampling", group, #drawn)
      if groups.has_variance(group) then kept[#kept + 1] = group end
    end
    if #kept >= o.groups then return tables.slice(kept, 1, o.groups), drawn end
  end
  local message =
    "dynamic sampling ran dry: after %d rounds, %d of %d groups have rewards that differ (%d wanted)"
  local only_filters = o.max_rounds == 1 and #kept > 0
  if not only_filters then progress.sayf(message, o.max_rounds, #kept, #drawn, o.groups) end
  return #kept > 0 and kept or { drawn[1] }, drawn
end

return groups
