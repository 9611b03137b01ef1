local data = require "qhost.data"
local data_set = require "qhost.data.set"
local evaluation = require "qhost.evaluation"
local files = require "qhost.files"
local json = require "qhost.json"
local progress = require "qhost.progress"
local ranks = require "qhost.ranks"
local reward = require "qhost.reward"
local setting = require "qhost.setting"
local trained_model = require "qhost.cli.trained_model"
local usage = require "qhost.usage"

---@param help string
---@return string|false
local function optional_text(help) return setting.new(false, { type = "string", help = help }) end

local SETTINGS = trained_model.settings {
  data = optional_text "records with a `prompt` and an `answer`",
  columns = optional_text "the file's names for fields, such as prompt=Question",
  chat = setting.new(true, { help = "false leaves out the chat template" }),
  reward = setting.new("answer", { help = "as in grpo_text.lua" }),
  samples = setting.new(
    0,
    { type = "integer", min = 0, help = "the k of pass@k: tries besides the greedy one" }
  ),
  completions = optional_text "a JSONL file to write the greedy completions to",
}

---Checks the output's path first, so that a mistake doesn't waste the sampling.
---@param path string
---@param data_name string
local function prepare_output(path, data_name)
  if files.is_folder(path) then usage.fail("completions=%s is a folder; give a file's name", path) end
  local digest = data_set.digest(path)
  if digest and (data_set.digest(data_name) or ""):find(digest, 1, true) then
    usage.fail "completions= would overwrite data="
  end
  files.make_folder(path:match "^(.+)/" or ".")
end

---@param path string
---@param questions table[]
---@param answers qhost.Scored[][]
local function write_completions(path, questions, answers)
  local lines = {}
  for i, question in ipairs(questions) do
    local answer = answers[i][1]
    lines[i] = json.encode {
      prompt = question.prompt,
      completion = answer.text,
      reference = question.reference or question.answer,
      reward = answer.reward,
      finish = answer.finish,
      tokens = answer.length,
    } .. "\n"
  end
  files.write(path, table.concat(lines))
end

---@param answers qhost.Scored[][]
---@param mean number of their rewards
---@return number
local function standard_error(answers, mean)
  local squares = 0
  for _, only in ipairs(answers) do
    squares = squares + (only[1].reward - mean) ^ 2
  end
  return math.sqrt(squares / math.max(#answers - 1, 1) / #answers)
end

---@type qhost.Command
return {
  usage = "MODEL data=FILE [adapter=DIR] [--json] [key=value ...]",
  summary = "score greedy and sampled answers",
  operands = 1,
  settings = SETTINGS,
  flags = { ["--json"] = true },
  run = function(operands, parsed, cfg)
    if not cfg.data then usage.fail "give data=FILE, with a `prompt` and an `answer` in each record" end
    if cfg.completions then prepare_output(cfg.completions, cfg.data) end
    for _, key in ipairs(cfg.samples == 0 and { "temperature", "top_p", "seed" } or {}) do
      if parsed.overrides[key] then
        progress.sayf("warning: %s=%s has no effect without samples=K", key, cfg[key])
      end
    end
    if parsed.ranks then ranks.launch(parsed.ranks, parsed.device) end
    local records, scorer =
      data.read(cfg.data, { columns = cfg.columns }), reward.new(reward.terms(cfg.reward))
    local sampler, model = trained_model.load(operands[1], cfg)
    local encoding = { chat = cfg.chat, system = cfg.system, variables = cfg.template_variables or nil }
    local questions = data.questions(model.tokenizer, records, encoding)
    local result, answers = evaluation.answer_all(sampler, questions, scorer, {
      samples = cfg.samples,
      max_tokens = cfg.max_tokens,
      temperature = cfg.temperature,
      top_p = cfg.top_p,
      seed = cfg.seed,
    })
    if cfg.completions then write_completions(cfg.completions, questions, answers) end
    result.questions, result.greedy_stderr = #questions, standard_error(answers, result.greedy)
    if parsed.flags["--json"] then return print(json.encode(result)) end
    for _, name in ipairs(json.keys(result)) do
      print(("%-18s %10.6g"):format(name, result[name]))
    end
  end,
}
