-- Reward terms that look only at the sample and its problem.
local answers = require "qhost.answers"
local fail = require "qhost.fail"
local is_finite = require "qhost.is_finite"
local json = require "qhost.json"
local options = require "qhost.options"
local patterns = require "qhost.reward.patterns"
local trim = require("qhost.text").trim

local matchers = {}

local ANSWER, EXTRACT = { type = "string|number|function" }, { type = "string" }

---@param sample qhost.Rollout
---@return string
function matchers.text_of(sample) return sample.text or fail "the sample has no text" end

---@param o { answer: any }
---@param problem any
---@return string
function matchers.expected(o, problem)
  local answer = o.answer
  if type(answer) == "function" then
    answer = answer(problem)
  elseif answer == nil and type(problem) == "table" then
    answer = problem.answer
  end
  if type(answer) == "number" then return json.encode(answer) end
  if type(answer) == "string" then return answer end
  local origin = type(problem) == "table" and problem.origin
  fail("the problem%s has no answer", origin and " at " .. origin or "")
end

---A scorer that gives `matches` the completion, or what `extract` last captures in it, and the answer.
---@param caller string
---@param o { answer: any, extract: string? }
---@param matches fun(text: string, answer: string): boolean
---@return qhost.Scorer
local function comparing(caller, o, matches)
  local extract = o.extract and patterns.extractor(caller, o.extract)
  return function(sample, problem)
    local answer, text = matchers.expected(o, problem), matchers.text_of(sample) --[[@as string?]]
    if extract then
      text = extract(text --[[@as string]])
    end
    return text ~= nil and matches(text, answer)
  end
end

---Whether the completion gives the answer, as q.rl.gives_answer decides.
---@param opts? { answer?: any, extract?: string }
---@return qhost.Scorer
function matchers.answer(opts)
  local o = options.check("q.reward.answer", opts, { answer = ANSWER, extract = EXTRACT })
  return comparing("q.reward.answer", o, answers.gives_answer)
end

---Whether the completion is the answer, but for white space around them.
---@param opts? { answer?: any, extract?: string, ignore_case?: boolean }
---@return qhost.Scorer
function matchers.exact(opts)
  local schema = { answer = ANSWER, extract = EXTRACT, ignore_case = { type = "boolean" } }
  local o = options.check("q.reward.exact", opts, schema)
  local function plain(text) return trim(o.ignore_case and text:lower() or text) end
  return comparing("q.reward.exact", o, function(text, answer) return plain(text) == plain(answer) end)
end

---Whether the completion's final answer is a number within `tolerance + relative * |answer|` of the answer.
---@param opts? { answer?: any, extract?: string, tolerance?: number, relative?: number }
---@return qhost.Scorer
function matchers.numeric(opts)
  local margin = { type = "number", min = 0, default = 0 }
  local schema = { answer = ANSWER, extract = EXTRACT, tolerance = margin, relative = margin }
  local o = options.check("q.reward.numeric", opts, schema)
  return comparing("q.reward.numeric", o, function(text, answer)
    local wanted, found = answers.number(answers.read(answer)), answers.number(answers.given(text))
    if not (wanted and is_finite(wanted)) then fail("the answer %q is not a number", answer) end
    local allowed = o.tolerance + o.relative * math.abs(wanted)
    if allowed == 0 and math.abs(wanted) >= 2 ^ 53 then return answers.gives_answer(text, answer) end
    return found ~= nil and math.abs(found - wanted) <= allowed
  end)
end

---Whether a Lua pattern is found in the completion.
---@param pattern string
---@return qhost.Scorer
function matchers.pattern(pattern)
  patterns.check("q.reward.pattern", pattern)
  return function(sample) return matchers.text_of(sample):find(pattern) ~= nil end
end

local LENGTH = {
  free = { type = "integer", min = 0, default = 0 },
  max = { type = "integer", min = 1, required = true },
}

---0 for up to `free` tokens written, falling in a line to -1 at `max`.
---@param opts { free?: integer, max: integer }
---@return qhost.Scorer
function matchers.length(opts)
  local o = options.check("q.reward.length", opts, LENGTH)
  if o.free >= o.max then fail "q.reward.length: 'free' must be less than 'max'" end
  return function(sample)
    local written = 0
    for _, sequence in ipairs(sample.turns or { sample }) do
      for _, flag in ipairs(sequence.mask) do
        written = written + flag
      end
    end
    return math.max(-1, math.min(0, (o.free - written) / (o.max - o.free)))
  end
end

return matchers
