-- GRPO for an agent that calls tools. Without data= and tools=, it learns to solve word problems with a calculator.
--
--   qhost recipes/agent.lua model=ibm-granite/granite-3.1-1b-a400m-instruct quantize=nvfp4
--   qhost recipes/agent.lua model=MODEL data=questions.jsonl tools=tools.py:search,tools.py:read max_turns=8
local q = require "qhost"

local COUNT, TEXT = { type = "integer", min = 1 }, { type = "string" }
local cfg = q.config {
  model = q.fixed "builtin:glm-mini",
  quantize = q.fixed(false, { choices = { "nvfp4" } }), -- nvfp4 quantizes a bf16 model as it loads
  from = q.fixed(false, TEXT), -- an adapter to start from, such as runs/sft/adapter
  rank = q.fixed(16, COUNT),
  targets = q.fixed "all",

  data = q.fixed(false, TEXT), -- records with a `prompt` and an `answer`
  held_out = q.fixed(false, COUNT), -- how many; by default a tenth, and at most 200
  columns = q.fixed(false, TEXT), -- the file's names for fields, such as prompt=Question,answer=Reply
  template_variables = q.fixed(false, { type = "table" }), -- such as enable_thinking=false
  tools = q.setting(false, TEXT), -- Python functions, as FILE.py:NAME; several with commas
  reward = "answer", -- of the last turn; or exact, numeric, math_verify, FILE.py:NAME, FILE.lua or a URL

  groups = q.setting(16, COUNT), -- questions a step
  group_size = q.setting(8, COUNT), -- episodes a question
  max_turns = q.setting(4, COUNT),
  max_tokens = q.setting(96, COUNT), -- of a turn
  temperature = q.setting(1, { min = 0 }),
  minibatches = q.setting(2, COUNT), -- updates a step
  lr = 1e-4,

  out = "runs/agent",
  seed = q.fixed(1, { type = "integer" }),
  steps = 30,
  save_every = 10,
  eval_every = q.setting(10, { type = "integer", min = 0, resume = "free" }), -- 0 is only first and last
  eval_samples = q.setting(0, { type = "integer", min = 0 }), -- the k of pass@k
}

---@param expression string
---@return string
local function calculate(expression)
  assert(expression:find "^[%d%s.()*/+^-]+$", "use only numbers, brackets and + - * / ^")
  local compute = assert(load("return " .. expression:gsub("%-", "- "), "=expression", "t", {}))
  return ("%.15g"):format(compute())
end

local tools = {}
for target in (cfg.tools or ""):gmatch "[^,]+" do
  tools[#tools + 1] = target
end
tools[1] = tools[1]
  or {
    name = "calculator",
    description = "Evaluates an arithmetic expression.",
    parameters = { expression = "string" },
    run = function(arguments) return calculate(arguments.expression) end,
  }

-- A has four digits, B three, and C five.
local STORIES = {
  { "A warehouse has $A crates of $B bolts each, and ships $C bolts. How many bolts are left?", "$A*$B-$C" },
  { "A fund holds $C dollars. Then $A members each pay in $B dollars. What does it hold now?", "$C+$A*$B" },
  {
    "Of $C tickets, $A stay unsold. The others sell for $B dollars each. What do they bring in?",
    "($C-$A)*$B",
  },
  { "A mill makes $C sheets by day and $A by night. How many does it make in $B days?", "($C+$A)*$B" },
  { "Each of $C parts sells for $A cents and costs $B cents. What is the profit in cents?", "$C*($A-$B)" },
  {
    "A field is $A m long and $B m wide, and a pond covers $C square m of it. What area is dry?",
    "$A*$B-$C",
  },
}
assert(cfg.data or not cfg.columns, "columns= names the fields of data=, so give that too")
local records = cfg.data and q.data.open(cfg.data, { columns = cfg.columns, stream = 2 ^ 23 }) or {}
local rng = q.random.new "stories"
for i = 1, cfg.data and 0 or 2000 do
  local story = rng:choice(STORIES)
  local numbers = { A = rng:integer(1000, 9999), B = rng:integer(101, 999), C = rng:integer(10000, 99999) }
  records[i] =
    { prompt = (story[1]:gsub("%$(%u)", numbers)), answer = calculate((story[2]:gsub("%$(%u)", numbers))) }
end

local reward = q.reward.new(q.reward.terms(cfg.reward))
local model = q.load(cfg.model, { quantize = cfg.quantize, adapter = cfg.from })
local questions = q.data.questions(model.tokenizer, records)
local train, held_out = q.data.split(questions, { seed = cfg.seed, held_out = cfg.held_out or nil })

local lora = cfg.from and { from = cfg.from } or { rank = cfg.rank, targets = cfg.targets }
lora.seed = cfg.seed
local policy = model:lora(lora)
local agent = q.agent(policy, {
  tools = tools,
  max_turns = cfg.max_turns,
  max_tokens = cfg.max_tokens,
  variables = cfg.template_variables or nil,
})
local run = q.run(policy, cfg, { examples = train, batch_size = cfg.groups })
local tries = { samples = cfg.eval_samples, temperature = cfg.temperature }
run:evaluate(function() return q.evaluate(agent, held_out, reward, tries) end)

for _ in run:steps(cfg.steps) do
  local asked = run:batch(cfg.groups)
  local groups = agent:play(asked, { n = cfg.group_size, temperature = cfg.temperature })
  reward:score(groups, asked)

  local batch, stats = {}, {}
  for _, group in ipairs(groups) do
    q.rl.add_advantages(group, batch)
  end
  for _, minibatch in ipairs(q.rl.minibatches(batch, { count = cfg.minibatches })) do
    stats[#stats + 1] = policy:backward(minibatch, function(t)
      local ratio = (t.logp - t.sample_logp):exp()
      return { policy = q.rl.clipped(ratio, t.advantage, 0.2, 0.28):mean() }
    end)
    stats[#stats + 1] = policy:step { lr = run:value "lr" }
  end
  run:log(q.rl.reward_stats(groups), q.rl.merge_stats(stats))
end

run:finish()
