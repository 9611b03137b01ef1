-- Reward terms that Python computes: TRL's and verl's functions, and math-verify.
local answers = require "qhost.answers"
local fail = require "qhost.fail"
local json = require "qhost.json"
local matchers = require "qhost.reward.matchers"
local options = require "qhost.options"
local progress = require "qhost.progress"
local python = require "qhost.python"

local terms = {}

local state = { global_step = 0, max_steps = 0 } -- what TRL calls the trainer's
local logged = {} ---@type table<string, { sum: number, count: integer }>

---The callback that tells the functions where the run is, and logs the means of the figures that they report.
---@return qhost.Callback
function terms.follow_run()
  return {
    between_steps = function(done, last)
      state, logged = { global_step = done, max_steps = last }, {}
    end,
    step_ending = function(metrics)
      for name, total in pairs(logged) do
        metrics.reward_metrics = metrics.reward_metrics or {}
        metrics.reward_metrics[name] = total.sum / total.count
      end
    end,
  }
end

---@param problem any
---@return table
local function describe_problem(problem)
  local asked = type(problem) == "table" and problem or { prompt = problem }
  local record, prompt = json.object(json.copy(asked.record or asked)), asked.prompt or ""
  record.tokens = asked.record and record.tokens or nil
  local messages = type(prompt) == "table" and prompt or { { role = "user", content = prompt } }
  local is_chat = type(record.prompt or record.messages or record.conversations) == "table"
  return {
    record = record,
    answer = asked.answer,
    messages = messages,
    text = messages[#messages].content,
    is_chat = is_chat,
  }
end

---The ids that the model wrote, as text, which is many times quicker to send than a list.
---@param sample qhost.Rollout
---@return string
local function written_ids(sample)
  local ids, count, mask = {}, 0, sample.mask or {}
  for i, id in ipairs(sample.tokens or {}) do
    if mask[i] == 1 then
      ids[count + 1], count = id, count + 1
    end
  end
  return table.concat(ids, " ")
end

---Items `first` to `last` as python/qhost/rewards.py takes them, with each problem once.
---@param items qhost.RewardItem[]
---@param first integer
---@param last integer
---@param with_ids boolean
---@return table[] samples, table[] problems
local function describe(items, first, last, with_ids)
  local samples, problems = {}, {}
  for index = first, last do
    local sample, problem = items[index].sample, items[index].problem
    if index == first or problem ~= items[index - 1].problem then
      problems[#problems + 1] = describe_problem(problem)
    end
    local ids = with_ids and written_ids(sample) or nil
    samples[#samples + 1] =
      { text = matchers.text_of(sample), messages = sample.messages, ids = ids, problem = #problems }
  end
  return samples, problems
end

---@param metrics table<string, number[]>
local function log_metrics(metrics)
  for name, values in pairs(metrics) do
    local total = logged[name] or { sum = 0, count = 0 }
    for _, value in ipairs(values) do
      total.sum, total.count = total.sum + value, total.count + 1
    end
    logged[name] = total
  end
end

---Starts every call, and then gives each one to `finish`. An error drops those that are left.
---@param f qhost.PythonFunction
---@param count integer
---@param start fun(index: integer): qhost.PythonCall
---@param finish fun(index: integer, call: qhost.PythonCall)
local function call_all(f, count, start, finish)
  local ok, failure = pcall(function()
    local calls = {}
    for index = 1, count do
      calls[index] = start(index)
    end
    for index, call in ipairs(calls) do
      finish(index, call)
    end
  end)
  if ok then return end
  f:close()
  error(failure, 0)
end

local COUNT = { type = "integer", min = 1 }
local FUNCTION_OPTIONS = {
  workers = COUNT,
  threads = COUNT,
  timeout = { type = "number" },
  retries = { type = "integer", default = 1 },
}

---A reward function as TRL or verl would call it. TRL's gets all the samples at once, and verl's one in each call.
---@param target string FILE.py:NAME or MODULE:NAME
---@param opts? qhost.PythonOptions by default, a call whose process hangs or dies is tried once more
---@return qhost.BatchScorer
function terms.python(target, opts)
  local f = python.func(target, options.check("q.reward.python", opts, FUNCTION_OPTIONS))
  local convention = f:sibling "qhost.rewards:convention"(target)
  local caller = f:sibling("qhost.rewards:" .. convention)
  local function score_all(items, report)
    local size = convention == "verl" and 1 or math.max(#items, 1)
    local function start(index)
      local samples, problems = describe(items, (index - 1) * size + 1, index * size, convention == "trl")
      return caller:start(target, samples, problems, state)
    end
    call_all(f, #items / size, start, function(index, call)
      local ok, reply = call:outcome()
      if ok then log_metrics(reply.metrics) end
      for i = 1, size do
        report((index - 1) * size + i, ok and reply.scores[i], not ok and reply or nil)
      end
    end)
  end
  return { score_all = score_all }
end

local MAX_CHECKERS = 16
local MATH_VERIFY = {
  answer = { type = "string|number|function" },
  workers = COUNT,
  timeout = { type = "number", default = 30 },
}

---Whether math-verify finds the completion, after any reasoning, equal to the answer. One that takes over
---`timeout` seconds, as a tower of powers does, earns 0.
---@param opts? { answer?: any, workers?: integer, timeout?: number }
---@return qhost.BatchScorer
function terms.math_verify(opts)
  local o = options.check("q.reward.math_verify", opts, MATH_VERIFY)
  local probe = python.func("qhost.rewards:cores_for", { name = "math_verify" })
  local workers = o.workers or math.min(probe "math_verify", MAX_CHECKERS)
  probe:close()
  local verify =
    python.func("qhost.rewards:math_verify", { name = "math_verify", workers = workers, timeout = o.timeout })
  local function score_all(items, report)
    local unchecked, first = 0, nil
    local function start(index)
      local reference = matchers.expected(o, items[index].problem)
      local written = answers.written(reference)
      return verify:start(
        answers.after_reasoning(matchers.text_of(items[index].sample)),
        written or reference,
        written ~= nil
      )
    end
    call_all(verify, #items, start, function(index, call)
      local ok, is_equal = call:outcome()
      if call.has_timed_out or (ok and is_equal == nil) then
        ok, is_equal, unchecked, first = true, false, unchecked + 1, first or items[index].place
      end
      report(index, ok and is_equal, not ok and is_equal or nil)
    end)
    local text =
      "math-verify ran out of time or couldn't read the reference for %d of %d samples, which earn 0; the first is %s"
    if first then progress.sayf(text, unchecked, #items, first) end
  end
  return { score_all = score_all }
end

---reasoning-gym's own score, for the records of data=reasoning-gym:TASK.
---@return qhost.BatchScorer
function terms.reasoning_gym()
  local score = python.func("qhost.environments:gym_score", { name = "reasoning-gym", retries = 1 })
  local function score_all(items, report)
    local function start(index)
      local problem = items[index].problem
      local record = type(problem) == "table" and problem.record or {}
      if not record.gym_task then fail "reward=reasoning_gym needs data=reasoning-gym:TASK" end
      local answer = answers.submitted(matchers.text_of(items[index].sample))
      return score:start(record.gym_task, json.object(), record.gym_seed, answer)
    end
    call_all(score, #items, start, function(index, call)
      local ok, value = call:outcome()
      report(index, value, not ok and value or nil)
    end)
  end
  return { score_all = score_all }
end

return terms
