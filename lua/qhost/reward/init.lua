-- A reward as a sum of named, weighted terms.
local fail = require "qhost.fail"
local inspect = require "qhost.inspect"
local is_finite = require "qhost.is_finite"
local matchers = require "qhost.reward.matchers"
local options = require "qhost.options"
local phases = require "qhost.phases"
local progress = require "qhost.progress"
local python = require "qhost.reward.python"
local references = require("qhost.rl.groups").references
local tables = require "qhost.tables"

---@alias qhost.Scorer fun(sample: any, problem: any): number|boolean

---Scores all of a call's samples together, and reports each one's value or why it has none.
---@class qhost.BatchScorer
---@field score_all fun(items: qhost.RewardItem[], report: fun(index: integer, value: any, failure?: string))

---@class qhost.RewardItem
---@field sample qhost.Rollout
---@field problem any
---@field place string for messages

---@class qhost.RewardTerm
---@field name string
---@field score qhost.Scorer|qhost.BatchScorer
---@field weight number|fun(): number
---@field fallback? number

local TERM = {
  score = { type = "function|table", required = true },
  weight = { type = "number|function", default = 1 },
  fallback = { type = "number" },
}

---@class qhost.Reward
---@field package terms qhost.RewardTerm[]
local Reward = {}
Reward.__index = Reward

---A term is a scorer, or `{ score, weight = 1, fallback }`.
---@param given table<string, qhost.Scorer|qhost.BatchScorer|table>
---@return qhost.Reward
local function new(given)
  if type(given) ~= "table" or next(given) == nil or given[1] ~= nil then
    fail "q.reward.new: expected terms by name, as in { correct = q.reward.answer() }"
  end
  local terms = {}
  for i, name in ipairs(tables.sorted_keys(given)) do
    ---@type any, string
    local term, caller = given[name], ("q.reward.new: term '%s'"):format(name)
    if type(term) ~= "table" or term.score_all then term = { score = term } end
    term = options.check(caller, term, TERM)
    if type(term.score) == "table" and not term.score.score_all then
      error(caller .. ": 'score' must be a function, or come from q.reward", 0)
    end
    if not is_finite(term.fallback or 0) then error(caller .. ": 'fallback' must be finite", 0) end
    terms[i], term.name = term, name
  end
  return setmetatable({ terms = terms }, Reward)
end

---@param term qhost.RewardTerm
---@param items qhost.RewardItem[]
---@return number[] values, table<integer, true> failed
local function evaluate(term, items)
  local values, failed, failures, first_failure = {}, {}, 0, nil
  local function report(index, value, failure)
    if type(value) == "boolean" then value = value and 1 or 0 end
    if not (failure or is_finite(value)) then
      failure = ("it gave %s, not a finite number"):format(inspect.format(value))
    end
    if failure then
      failure = ("the reward term '%s' failed on %s: %s"):format(term.name, items[index].place, failure)
      value = term.fallback or error(failure, 0)
      failed[index], failures, first_failure = true, failures + 1, first_failure or failure
    end
    values[index] = value
  end

  local score = term.score
  if type(score) == "table" then
    score.score_all(items, report)
  else
    ---@cast score qhost.Scorer
    for index, item in ipairs(items) do
      local ok, value = pcall(score, item.sample, item.problem)
      if not ok and value == "interrupted" then error(value, 0) end -- Ctrl-C is no failure of the term
      report(index, value, not ok and tostring(value) or nil)
    end
  end
  if failures > 0 then
    progress.sayf("%s; %d of %d samples got its fallback, %g", first_failure, failures, #items, term.fallback)
  end
  return values, failed
end

---Gives each member of each group its `reward` and `reward_terms`. After an error, none has been changed.
---@param groups table[] each a list of samples or episodes
---@param problems? any[] what each group was asked
---@return qhost.Group[] groups
function Reward:score(groups, problems)
  options.check_self(self, Reward, "reward", "score")
  if type(groups) ~= "table" or (problems and #problems ~= #groups) then
    fail "reward:score: expected a list of groups, and perhaps a list with the problem of each"
  end
  local items, results = {}, {}
  for g, group in ipairs(groups) do
    if type(group) ~= "table" or group.tokens or group.turns then
      fail "reward:score: expected a list of groups, each a list of samples"
    end
    for s, sample in ipairs(group) do
      local place = ("sample %d of group %d"):format(s, g)
      items[#items + 1] = { sample = sample, problem = problems and problems[g], place = place }
      results[#items] = { reward = 0, terms = {} }
    end
  end
  for _, term in ipairs(self.terms) do
    local weight = term.weight
    if type(weight) == "function" then weight = weight() end
    if not is_finite(weight) then
      fail("the weight of the reward term '%s' is %s", term.name, inspect.format(weight))
    end
    local stop_timing = phases.start "rewards"
    local values, failed = stop_timing(evaluate(term, items))
    for i, result in ipairs(results) do
      result.reward, result.terms[term.name] = result.reward + weight * values[i], values[i]
      if term.fallback then
        result.failures = result.failures or {}
        result.failures[term.name] = failed[i] and 1 or 0
      end
    end
  end
  for i, item in ipairs(items) do
    local sample, result = item.sample, results[i]
    sample.reward, sample.reward_terms, sample.reward_failures = result.reward, result.terms, result.failures
    local problem = type(item.problem) == "table" and item.problem or {}
    local reference = rawget(problem, "reference") or rawget(problem, "answer")
    references[sample] = type(reference) == "string" and reference or nil
  end
  return groups
end

return {
  new = new,
  terms = require "qhost.reward.named",
  answer = matchers.answer,
  exact = matchers.exact,
  numeric = matchers.numeric,
  pattern = matchers.pattern,
  length = matchers.length,
  math_verify = python.math_verify,
  python = python.python,
  http = require "qhost.reward.remote",
}
