-- Which checkpoint is best: the metric that decides, each checkpoint's score, and best_checkpoint.json.
local files = require "qhost.files"
local json = require "qhost.json"
local log = require "qhost.log"
local options = require "qhost.options"
local progress = require "qhost.progress"

local ranking = {}

local SCORED_STEPS = 10 -- the most that a checkpoint's score is the mean of

---The first of these that a step has ranks the checkpoints, unless best_by= says. A minus: lower is better.
local TRAINING, EVALUATION = { "reward_mean", "-loss" }, { "eval/greedy", "eval/reward_mean", "-eval/loss" }

---@class qhost.Ranking
---@field prefers_evaluation? boolean the run evaluates as it goes
---@field lacks_metric? boolean no step has had the metric of best_by=, so any checkpoint may be the best
---@field package state qhost.Checkpoint
---@field package path string
---@field package best? { checkpoint: string, step: integer, metric: string, value: number }
local Ranking = {}
Ranking.__index = Ranking

---@param state qhost.Checkpoint
---@param folder string the run's
---@return qhost.Ranking
function ranking.new(state, folder)
  return setmetatable({ state = state, path = folder .. "/best_checkpoint.json" }, Ranking)
end

---@param metric? string
---@return boolean
function ranking.is_evaluation(metric) return metric ~= nil and metric:find "^%-?eval[/.]" ~= nil end

---@param metrics table<string, any>
---@return table<string, number> values a nested one as both a/b and a.b
local function flatten(metrics)
  local values = { step = metrics.step }
  log.each_number(metrics, function(name, value)
    values[name], values[name:gsub("/", ".")] = value, value
  end)
  return values
end

---@param candidates string[]
---@param values table<string, number>
---@return string? metric the first that has a value
---@return number? score higher is better
local function first_score(candidates, values)
  for _, metric in ipairs(candidates) do
    local minus, name = metric:match "^(%-?)(.*)"
    if values[name] then return metric, minus == "" and values[name] or -values[name] end
  end
end

---Whether an evaluation has a result that ranks checkpoints without best_by=.
---@param result table<string, any>
---@return boolean
function ranking.has_headline(result) return first_score(EVALUATION, flatten { eval = result }) ~= nil end

---Scores a step. An evaluation counts alone, and training metrics, being noisy, are averaged over the last few.
---@param metrics table<string, any>
---@param best_by? string
---@return number? evaluated the score, if it is an evaluation's
function Ranking:add(metrics, best_by)
  local state, values = self.state, flatten(metrics)
  local metric, score =
    first_score(best_by and { best_by } or self.prefers_evaluation and EVALUATION or TRAINING, values)
  if ranking.is_evaluation(state.ranked_by) or (metric and state.ranked_by and metric ~= state.ranked_by) then
    state.recent = {}
  end
  state.ranked_by = metric or state.ranked_by
  state.recent[#state.recent + 1] = score
  if #state.recent > SCORED_STEPS then table.remove(state.recent, 1) end

  local lacked_metric = self.lacks_metric
  self.lacks_metric = best_by ~= nil and state.ranked_by ~= best_by
  if best_by and self.lacks_metric and not lacked_metric then
    local message =
      "warning: best_by=%s: step %d has no such metric%s; no checkpoint is deleted until one has"
    progress.sayf(message, best_by, state.step, options.suggest(best_by:gsub("^%-", ""), values))
  end
  return ranking.is_evaluation(metric) and score or nil
end

---Scores the policy as it starts, if evaluations are what ranks.
---@param result table<string, any>
---@param best_by? string
function Ranking:add_first(result, best_by)
  if ranking.is_evaluation(best_by) or (self.prefers_evaluation and not best_by) then
    self:add({ eval = result }, best_by)
  end
end

---The score of the checkpoint that is about to be saved.
---@return number
function Ranking:take_score()
  local recent, sum = self.state.recent or {}, 0
  for _, score in ipairs(recent) do
    sum = sum + score
  end
  self.state.recent = {}
  return #recent > 0 and sum / #recent or -math.huge
end

---Writes best_checkpoint.json.
---@param leader? qhost.StoredCheckpoint
function Ranking:publish(leader)
  local minus, metric = (leader and leader.ranked_by or self.state.ranked_by or ""):match "^(%-?)(.*)"
  self.best = leader
    and {
      checkpoint = leader.path:match "[^/]*/[^/]*$",
      step = leader.step,
      metric = metric,
      value = minus == "" and leader.score or 0 - leader.score,
    }
  if self.best then return json.write(self.path, self.best) end
  files.remove(self.path)
end

function Ranking:announce()
  local best = self.best
  if not best then return end
  local message = "the best checkpoint is %s, of step %d, with %s %.4g"
  progress.sayf(message, self.path:match "^.*/" .. best.checkpoint, best.step, best.metric, best.value)
end

return ranking
