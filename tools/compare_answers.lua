-- Compares the answer checker with math-verify on a JSONL file of `completion` and `reference`, and lists the
-- completions on which they disagree. QHOST_PYTHON must have math-verify.
--
--   build/qhost tools/compare_answers.lua data=completions.jsonl
local answers = require "qhost.answers"
local q = require "qhost"

local cfg = q.config { data = "", tail = 300 } -- bytes shown of each completion's end

local records, groups, problems = q.data.read(cfg.data), {}, {}
for i, record in ipairs(records) do
  groups[i], problems[i] = { { text = record.completion } }, { answer = tostring(record.reference) }
end
q.reward.new({ checker = q.reward.answer(), math_verify = q.reward.math_verify() }):score(groups, problems)

local counts = { ["1 1"] = 0, ["0 0"] = 0, ["1 0"] = 0, ["0 1"] = 0 }
for i, group in ipairs(groups) do
  local text, terms = group[1].text, group[1].reward_terms
  local verdicts = terms.checker .. " " .. terms.math_verify
  counts[verdicts] = counts[verdicts] + 1
  if terms.checker ~= terms.math_verify then
    local payer, wanted =
      terms.checker == 1 and "the checker" or "math-verify", answers.read(problems[i].answer)
    print(
      ("record %d: only %s pays. The reference is %s, and the checker read %s in"):format(
        i,
        payer,
        wanted,
        answers.given(text)
      )
    )
    print(("    %s\n"):format(text:sub(-cfg.tail):gsub("\n", "\n    ")))
  end
end
print(
  ("%d completions: both pay %d, neither %d, only the checker %d, only math-verify %d; they agree on %.2f%%"):format(
    #records,
    counts["1 1"],
    counts["0 0"],
    counts["1 0"],
    counts["0 1"],
    100 * (counts["1 1"] + counts["0 0"]) / #records
  )
)
