-- q.reward.terms: the terms that a recipe's `reward=` setting names.
local fail = require "qhost.fail"
local matchers = require "qhost.reward.matchers"
local options = require "qhost.options"
local python = require "qhost.reward.python"
local remote = require "qhost.reward.remote"
local trim = require("qhost.text").trim

local BUILT_IN = {
  answer = matchers.answer,
  exact = matchers.exact,
  numeric = matchers.numeric,
  math_verify = python.math_verify,
  reasoning_gym = python.reasoning_gym,
}

---@param path string a file that returns a scorer
---@return qhost.Scorer|qhost.BatchScorer
local function from_lua(path)
  local chunk, failure = loadfile(path)
  if not chunk then error("reward: " .. failure, 0) end
  local scorer = chunk()
  if type(scorer) == "function" or (type(scorer) == "table" and scorer.score_all) then return scorer end
  fail("reward: %s must return a function(sample, problem)", path)
end

---@param item string
---@return string name, qhost.Scorer|qhost.BatchScorer scorer
local function term_of(item)
  local built_in = BUILT_IN[item:gsub("%-", "_")]
  if built_in then return "correct", built_in() end
  if item:lower():find "^https?://" then return "server", remote { url = item } end
  if item:find "%.lua$" then return item:match "([^/]*)%.lua$", from_lua(item) end
  if item:find ":" then return item:match "[^:.]*$", python.python(item) end
  if item:find "%.py$" then return "score", python.python(item .. ":compute_score") end -- verl's default name
  local text =
    "reward: '%s'%s is none of answer, exact, numeric, math_verify, FILE.py:NAME, FILE.lua or a URL"
  fail(text, item, options.suggest(item, BUILT_IN))
end

---The terms for `q.reward.new` that a setting names, such as "answer" or "math_verify,style.py:brevity*0.1".
---@param setting string `answer`, `exact`, `numeric`, `math_verify`, FILE.py:NAME, FILE.lua or a URL, each with any *WEIGHT
---@return table<string, table> terms
return function(setting)
  if type(setting) ~= "string" or not setting:find "[^%s,]" then
    error("reward: expected a name such as answer, got " .. tostring(setting), 0)
  end
  local terms = {}
  for part in setting:gmatch "[^,]+" do
    local item, weight = part:match "^(.*)%*(.*)$"
    if weight and not tonumber(weight) then fail("reward: the weight in '%s' is no number", part) end
    item = trim(item or part)
    local name, scorer = term_of(item)
    if terms[name] then name = item:gsub("[^%w_]+", "_") end
    if terms[name] then fail("reward: '%s' is given twice", item) end
    terms[name] = { score = scorer, weight = tonumber(weight) or 1 }
  end
  return terms
end
