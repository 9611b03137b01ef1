-- Reward terms that look only at the sample and its problem.
local answers = require "qhost.rl.answers"
local json = require "qhost.json"
local options = require "qhost.options"

local matchers = {}

local ANSWER, EXTRACT = { type = "string|number|function" }, { type = "string" }

---@param sample qhost.Rollout
---@return string
function matchers.text_of(sample) return sample.text or error("the sample has no text", 0) end

---@param o { answer: any }
---@param problem any
---@return string
local function expected(o, problem)
  local answer = o.answer
  if type(answer) == "function" then
    answer = answer(problem)
  elseif answer == nil and type(problem) == "table" then
    answer = problem.answer
  end
  if type(answer) == "number" then return json.encode(answer) end
  return type(answer) == "string" and answer or error("the problem has no answer", 0)
end

---The text or, with `extract`, what that last captures in it.
---@param o { extract: string? }
---@param sample qhost.Rollout
---@return string?
local function given(o, sample)
  local text, last = matchers.text_of(sample), nil
  if not o.extract then return text end
  if o.extract:find "^%^" then return text:match(o.extract) end -- gmatch has no anchor
  for found in text:gmatch(o.extract) do
    last = found
  end
  return last
end

---@param text string
---@return string
local function trim(text) return text:match "^%s*(.*%S)" or "" end

---Whether the completion gives the answer, as q.rl.gives_answer decides.
---@param opts? { answer?: any, extract?: string }
---@return qhost.Scorer
function matchers.answer(opts)
  local o = options.check("q.reward.answer", opts, { answer = ANSWER, extract = EXTRACT })
  return function(sample, problem)
    local answer, text = expected(o, problem), given(o, sample)
    return text ~= nil and answers.gives_answer(text, answer)
  end
end

---Whether the completion is the answer, but for white space around them.
---@param opts? { answer?: any, extract?: string, ignore_case?: boolean }
---@return qhost.Scorer
function matchers.exact(opts)
  local schema = { answer = ANSWER, extract = EXTRACT, ignore_case = { type = "boolean" } }
  local o = options.check("q.reward.exact", opts, schema)
  local function plain(text) return trim(o.ignore_case and text:lower() or text) end
  return function(sample, problem)
    local answer, text = expected(o, problem), given(o, sample)
    return text ~= nil and plain(text) == plain(answer)
  end
end

---Whether the completion's last number is within `tolerance + relative * |answer|` of the answer.
---@param opts? { answer?: any, extract?: string, tolerance?: number, relative?: number }
---@return qhost.Scorer
function matchers.numeric(opts)
  local margin = { type = "number", min = 0, default = 0 }
  local schema = { answer = ANSWER, extract = EXTRACT, tolerance = margin, relative = margin }
  local o = options.check("q.reward.numeric", opts, schema)
  return function(sample, problem)
    local answer, text = expected(o, problem), given(o, sample) or ""
    local wanted, found =
      tonumber((answer:gsub(",(%d%d%d)", "%1"))), tonumber(text) or answers.last_number(text)
    if not wanted or wanted - wanted ~= 0 then error(("the answer %q is not a number"):format(answer), 0) end
    return found ~= nil and math.abs(found - wanted) <= o.tolerance + o.relative * math.abs(wanted)
  end
end

---Whether a Lua pattern is found in the completion.
---@param pattern string
---@return qhost.Scorer
function matchers.pattern(pattern)
  if type(pattern) ~= "string" then error("q.reward.pattern: expected a Lua pattern", 0) end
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
  if o.free >= o.max then error("q.reward.length: 'free' must be less than 'max'", 0) end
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
