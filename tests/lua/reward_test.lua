local progress = require "qhost.progress"
local q = require "qhost"
local t = require "tests.lua.testing"

local function group_of(...)
  local group = {}
  for i, text in ipairs { ... } do
    group[i] = { text = text }
  end
  return group
end

t.test("terms are weighted, summed, and logged by name", function()
  local weight = 0.5
  local reward = q.reward.new {
    correct = q.reward.answer(),
    size = { score = function(sample) return #sample.text end, weight = function() return weight end },
  }
  local groups = reward:score(
    { group_of("7", "It is 8"), group_of "8" },
    { { answer = "7" }, { answer = 8 } }
  )
  t.equal({ groups[1][1].reward, groups[1][2].reward, groups[2][1].reward }, { 1.5, 3.5, 1.5 })
  t.near(q.rl.reward_stats(groups).reward_terms, { correct = 2 / 3, size = 3 }, 1e-12)
  weight = -1
  t.equal(reward:score({ group_of "7" }, { { answer = "7" } })[1][1].reward, 0)
end)

t.test("matchers", function()
  local boxed = "\\boxed{(.-)}"
  for index, case in ipairs {
    { q.reward.exact(), " Paris\n", "Paris", true },
    { q.reward.exact(), "paris", "Paris", false },
    { q.reward.exact(), "In Paris", "Paris", false },
    { q.reward.exact(), "0.1", 0.1, true },
    { q.reward.exact { ignore_case = true }, "paris", "Paris", true },
    { q.reward.exact { extract = boxed }, "\\boxed{a} or \\boxed{b}.", "b", true },
    { q.reward.exact { extract = boxed }, "b", "b", false },
    { q.reward.exact { extract = "^%a+" }, "Yes, it is", "Yes", true },
    { q.reward.exact { answer = "no" }, "no", "yes", true },
    { q.reward.numeric(), "It is 1,234.50.", "1234.5", true },
    { q.reward.numeric(), "1e3", "1,000", true },
    { q.reward.numeric(), "none", "0", false },
    { q.reward.numeric { tolerance = 0.01 }, "about 3.14", math.pi, true },
    { q.reward.numeric { tolerance = 0.001 }, "about 3.14", math.pi, false },
    { q.reward.numeric { relative = 0.02 }, "-99", -100, true },
    { q.reward.numeric { relative = 0.02 }, "1.1e-20", 1e-20, false },
    { q.reward.numeric { relative = 0.2 }, "1.1e-20", 1e-20, true },
    { q.reward.answer { extract = boxed }, "\\boxed{4} after 2 tries", "4", true },
    { q.reward.pattern "^<think>.-</think>", "<think>a</think>b", "", true },
    { q.reward.answer { extract = boxed }, "\\boxed{3\\sqrt{2}}", "2", false },
    { q.reward.exact { extract = boxed }, "\\boxed{\\frac{1}{2}}", "\\frac{1}{2}", true },
    { q.reward.exact { extract = boxed }, ("\\boxed{"):rep(1e5), "", false },
    { q.reward.exact { extract = "<a>(.-)</a>" }, "<a>1</a><a>2</a><a>3", "2", true },
    { q.reward.numeric(), "It is 3/4", "4", false },
    { q.reward.numeric(), "It is 3/4", "Divide.\n#### 0.75", true },
    { q.reward.numeric(), "123456789012345678", "123456789012345679", false },
    { q.reward.pattern "<|end|>%?\\sqrt", "<|end|>?\\sqrt", "", true },
    { q.reward.pattern "^<think>.-</think>", "b", "", false },
  } do
    t.equal({ index, case[1]({ text = case[2] }, { answer = case[3] }) }, { index, case[4] })
  end
end)

t.test("a regular expression is refused", function()
  for _, regex in ipairs {
    "^<think>.*?</think>",
    "(\\d+)",
    "(?:a)",
    "(yes|no)",
    "\\\\boxed",
    "[0-9]{1,3}",
    "[0-9]{4}",
    "yes|no",
    "boxed\\{(.*)\\}",
    "\\bno\\b",
    "[0-9]+\\.5",
  } do
    t.raises("is a regular expression", q.reward.pattern, regex)
    t.raises("is a regular expression", q.reward.answer, { extract = regex })
  end
end)

t.test("a setting names terms and their weights", function()
  local file = t.write(t.folder() .. "/size.lua", "return function(sample) return #sample.text end")
  local reward = q.reward.new(q.reward.terms(("answer, exact*2,%s*0.5"):format(file)))
  local sample = reward:score({ group_of "It is 7" }, { { answer = "7" } })[1][1]
  t.equal({ sample.reward, sample.reward_terms }, { 4.5, { correct = 1, exact = 0, size = 7 } })
  t.raises("did you mean 'answer'", q.reward.terms, "anwser")
  t.raises("is no number", q.reward.terms, "answer*x")
end)

-- Python functions, with nothing but the standard library.
local GRADERS = t.write(
  t.folder() .. "/graders.py",
  [[
import os

def text(prompts, completions, completion_ids, level, trainer_state, log_metric, **kwargs):
    assert prompts == ["q"] * 2 + ["r"] and completion_ids[0] == [5] and trainer_state.global_step == 0
    return [len(c) + k if k else None for c, k in zip(completions, level)]

async def chat(completions, solution):
    return [c[0]["content"] == s for c, s in zip(completions, solution)]

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    if solution_str == "die":
        os._exit(1)
    return {"score": extra_info["pay"] * (solution_str == ground_truth["n"]), "source": data_source}

def first(model_output, ground_truth, method="strict"):
    return model_output == ground_truth

def short(completions, **kwargs):
    return [1]
]]
)

local function python_rewards(setting, groups, problems)
  local rewards = {}
  for _, group in ipairs(q.reward.new(q.reward.terms(GRADERS .. setting)):score(groups, problems)) do
    for _, sample in ipairs(group) do
      rewards[#rewards + 1] = sample.reward
    end
  end
  return rewards
end

t.test("a Python function is called as TRL would call it", function()
  local groups = { group_of("7", "88"), group_of "9" }
  groups[1][1].tokens, groups[1][1].mask = { 4, 5 }, { 0, 1 }
  local problems =
    { { prompt = "q", answer = "7", record = { level = 10 } }, { prompt = "r", answer = "9", record = {} } }
  t.equal(python_rewards(":text", groups, problems), { 11, 12, 0 })
  t.equal(python_rewards(":chat*2", groups, problems), { 2, 0, 2 })
  t.raises("must return a list of 3 rewards", python_rewards, ":short", groups, problems)
  t.equal(python_rewards(":first", groups, problems), { 1, 0, 1 })
end)

t.test("or as verl would, and a sample that kills it costs no other its reward", function()
  local record =
    { data_source = "x", reward_model = { ground_truth = { n = "7" } }, extra_info = { pay = 3 } }
  local judge = { score = q.reward.python(GRADERS .. ":compute_score", { retries = 0 }), fallback = -1 }
  local group =
    q.reward.new({ judge = judge }):score({ group_of("7", "die", "8", "7") }, { { record = record } })[1]
  t.equal({ group[1].reward, group[2].reward, group[3].reward, group[4].reward }, { 3, -1, 0, 3 })
end)

t.test("the length penalty counts what the model wrote", function()
  local length = q.reward.length { free = 1, max = 3 }
  t.equal(length { mask = { 0, 0, 1 } }, 0)
  t.equal(length { turns = { { mask = { 0, 1 } }, { mask = { 0, 1 } } } }, -0.5)
  t.equal(length { mask = { 0, 1, 1, 1, 1 } }, -1)
end)

t.test("a failure names its term and sample, and leaves no reward", function()
  for cause, score in pairs {
    ["it gave nil"] = function(sample) return sample.text == "a" or nil end,
    ["it gave nan"] = function(sample) return sample.text == "a" or 0 / 0 end,
    ["it gave -inf"] = function(sample) return sample.text == "a" or -math.huge end,
    ['it gave "1"'] = function(sample) return sample.text == "a" or "1" end,
    ["no judge"] = function(sample) return sample.text == "a" or error("no judge", 0) end,
  } do
    local reward, groups = q.reward.new { judge = score }, { group_of("a", "b") }
    t.raises("term 'judge' failed on sample 2 of group 1: " .. cause, reward.score, reward, groups)
    t.equal(groups, { group_of("a", "b") })
  end
  local reward = q.reward.new { sum = q.reward.numeric() }
  t.raises("the problem has no answer", reward.score, reward, { group_of "1" })
  t.raises('"many" is not a number', reward.score, reward, { group_of "1" }, { { answer = "many" } })
  t.raises("a list of groups", reward.score, reward, { { tokens = {} } })
  t.raises("did you mean 'weight'", q.reward.new, { a = { score = print, wieght = 1 } })
  t.raises("terms by name", q.reward.new, { print })
end)

t.test("a sample's other fields are the recipe's own", function()
  local group =
    { { text = "3", reference = { 0, -1 }, tool_failures = 1 }, { text = "4", tool_failures = 0 } }
  local strict = setmetatable({ answer = "3" }, { __index = function(_, key) error("no " .. key) end })
  local stats = q.rl.reward_stats(q.reward.new({ right = q.reward.exact() }):score({ group }, { strict }))
  t.equal({ group[1].reference, group[2].reference }, { { 0, -1 } })
  t.equal({ stats.reward_mean, stats.tool_calls }, { 0.5 })
end)

t.test("a fallback is announced and counted", function()
  local said
  rawset(progress, "say", function(text) said = text end)
  local reward = q.reward.new { value = { score = function(s) return tonumber(s.text) end, fallback = -1 } }
  local stats = q.rl.reward_stats(reward:score { group_of("3", "x", "1", "1") })
  t.equal({ stats.reward_mean, stats.reward_failures }, { 1, { value = 0.25 } })
  assert(said:find "'value' failed on sample 2.*1 of 4 samples", said)
end)

t.test("an empty box leaves the closing statement to count", function()
  local completion = "So they have 28 pets.\n\n\\boxed{}"
  t.equal({ q.rl.gives_answer(completion, "28"), q.rl.gives_answer(completion, "27") }, { true, false })
end)

t.finish()
