local answers = require "qhost.answers"
local t = require "tests.lua.testing"

-- Each case is a completion, then references that it gives, then after `false` those that it doesn't.
local function check(cases)
  local wrong = {}
  for _, case in ipairs(cases) do
    local want = true
    for i = 2, #case do
      if not case[i] then
        want = false
      elseif answers.gives_answer(case[1], case[i]) ~= want then
        wrong[#wrong + 1] = ("%q %s %q"):format(case[1], want and "gives" or "doesn't give", case[i])
      end
    end
  end
  assert(#wrong == 0, "\n" .. table.concat(wrong, "\n"))
end

t.test(
  "the final answer is the last box, or after ####, or in the closing statement",
  function()
    check {
      { "\\boxed{3}, no: \\boxed{4}. That took 2 tries.", "4", false, "3", "2" },
      { "\\boxed{4} and then \\boxed{5", "4", false, "5" },
      { "\\boxed{3}\n#### 5", "5", false, "3" },
      { "#### 18\nI checked it 2 times.", "18", false, "2" },
      { "#### Step 2: add\nSo she has 7 left.", "7", false, "2" },
      { "#### Final Answer\n**12**", "12" },
      { "<answer>\n42\n</answer> 7", "42", false, "7" },
      { "<|begin_of_box|>42<|end_of_box|> in 7 days", "42", false, "7" },
      { "The answer is 18 dollars for 7 days.", "18", false, "7" },
      { "**Answer:** Janet makes $18 from 9 eggs.", "18", false, "9" },
      { "The final answer is:\n\\[\n12\n\\]\nafter 3 steps", "12", false, "3" },
      { "Answer: First we add 3 + 4 = 7.\nThen 7 + 5 = 12.", "12", false, "7" },
      { "3 + 4 = 7.\n\nLet me know if that helps!", "7", false, "4" },
      { "7 is not it, 8 is", "8", false, "7" },
      { "In 2020, 15 people came.", "15" },
      { "3 + 4 = 7, 7 * 2 = 14", "14" },
      { "She has 4*250=<<4*250=1000>>1000 tiles", "1000" },
      { "3 apples + 4 apples = 7 apples", "7" },
      { "2 x 9 = 18 (per day)", "18" },
      { "Totals:\n- 18 eggs", "18", false, "-18" },
      { "The final answer to the question is 12 after 3 days.", "12", false, "3" },
      { "| Total | 42 |", "42" },
      { "Total => 42", "42" },
      { "It is 5!", "5" },
      { "It is a 5-year plan", "5" },
      { "no number", false, "0" },
      { "", false, ".", "" },
    }
  end
)

t.test(
  "reasoning holds no answer",
  function()
    check {
      { "<think>\\boxed{3}</think>4", "4", false, "3" },
      { "so 3</think>Paris", "Paris", false, "3" },
      { "<think>It is \\boxed{3}", false, "3" },
      { "<think>3</think>I can't tell.", false, "3" },
    }
  end
)

t.test(
  "numbers are equal however they are written",
  function()
    check {
      { "It costs $1,234.50.", "1234.5", "$1,234.5", false, "1234", "50", "234.5" },
      { "\\boxed{\\$8{,}000}", "8000", "8,000", "8\\,000", "8 000", "8e3", "8 \\times 10^{3}", false, "0" },
      { "\\boxed{10,\\!000}", "10000" },
      { "It is −5", "-5", "−5", false, "5" },
      { "She is at -$5", "-5", false, "5" },
      { "5", "$5", "\\$5.00", "+5", "05", "x = 5", "5 \\text{ cm}", false, "5x", "50", "0.5" },
      { "\\boxed{\\dfrac12}", "\\frac{1}{2}", "1/2", ".5", "2/4", "50\\%", false, "1", "2", "12" },
      { "It is -\\frac{3}{4}.", "-0.75", "\\frac{-3}{4}", false, "3/4", "4" },
      { "\\boxed{2\\frac{1}{2}}", "2.5", "5/2", "2 1/2", "2½", false, "1", "1/2" },
      { "0.33", false, "1/3" },
      { "It is 25%.", "25", "0.25", "1/4", "25 percent", false, "2500" },
      { "It is 2 million.", "2000000", false, "2" },
      { "123456789012345678", "123,456,789,012,345,678", false, "123456789012345679" },
      { "\\boxed{-0.0}", "0" },
    }
  end
)

t.test(
  "a unit may be left out, but not changed",
  function()
    check {
      { "\\boxed{36 \\text{ cm}^2}", "36", "36 cm^2", false, "2", "36 kg" },
      { "It is 5km.", "5", "5 kilometers", false, "5 m" },
      { "\\boxed{90^\\circ}", "90", "90°" },
      { "He earns $18/day.", "18" },
      { "\\boxed{12 \\text{ red apples}}", "12" },
      { "答案是12个。", "12" },
    }
  end
)

t.test("part of an expression earns nothing", function()
  for _, given in ipairs {
    "1/2",
    "1 / 2",
    "\\frac{1}{2}",
    "\\sqrt{2}",
    "3\\sqrt{2}",
    "sqrt(2)",
    "√2",
    "2\\pi",
    "2π",
    "2 pi",
    "2x",
    "2ab",
    "x^2",
    "3^{2}",
    "3**2",
    "2²",
    "x + 2",
    "5-2",
    "5 - 2",
    "3 x 2",
    "3 \\times 2",
    "1,2",
    "1, 2",
    "(1, 2)",
    "1 or 2",
    "2 or 3",
    "1 and 2",
    "1:2",
    "1.2",
    "12",
    "-2",
    "\\pm 2",
    "x > 2",
    "x >= 2",
    "x \\le 2",
    "x != 2",
    "not 2",
    "2k",
    "x = 1 or x = 2",
    "x = 1, y = 2",
    "\\log 2",
    "2 thousand",
    "2 squared",
    "a_2",
    "|x| + 2",
    "1 1/2",
    "2 +",
  } do
    for _, frame in ipairs { "\\boxed{%s}", "#### %s", "The answer is %s.", "So we get $%s$", "%s" } do
      check { { frame:format(given), false, "2" } }
    end
  end
  check { { "\\boxed{2!}", false, "2" }, { "So it is 2 + \\sqrt{3}", "2+\\sqrt3", false, "\\sqrt{3}" } }
end)

t.test(
  "LaTeX and words are compared as text",
  function()
    check {
      { "\\boxed{\\left( 3, \\dfrac{\\pi}{2} \\right)}", "(3,\\frac{\\pi}{2})", false, "3", "(3,\\pi)" },
      { "So \\(y = x^{2} + 1\\).", "x^2+1", "y=x^2+1", false, "1", "z = x^2+1" },
      { "\\boxed{\\{1, 2\\}}", "\\{1,2\\}", false, "2" },
      { "\\boxed{\\text{(B)}}", "B", "(B)", false, "A" },
      { "The answer is (B) Paris.", "B", false, "A" },
      { "It is **Paris**!\n", "paris" },
      { "It is  new\nYork.", "New York" },
      { "Paris or Rome", false, "Paris", "Rome" },
      { "It is not Paris", false, "Paris" },
      { "piano", false, "no" },
      { "Use C++.", "C++", false, "C#" },
      { "Use C", false, "C++" },
      { "It was Apollo 11.", "Apollo 11", false, "Gemini 11" },
      { "答案是北京。", "北京", false, "京" },
      { "答案：北京", "北京" },
    }
  end
)

t.test("in an untrained model's noise, the last number counts", function()
  local noise = ("\239\191\189"):rep(2)
  check { { noise .. "k7Z[", "7" }, { noise .. "3/4", false, "4" } }
  check { { noise .. " So it is 2x", false, "2" }, { noise .. "\\sqrt{2}", false, "2" } }
end)

t.test("a reference may be a worked solution", function()
  for reference, read in pairs {
    ["Four have 4*250=<<4*250=1000>>1000.\n#### 1,000"] = "1,000",
    ["Halve it: $\\boxed{\\frac{1}{2}}$ for all 3."] = "\\frac{1}{2}",
    ["Add 3 and 4. The answer is 7."] = "7",
    ["Six sevens make 42."] = "42",
    ["World War 2"] = "World War 2",
  } do
    t.equal(answers.read(reference), read)
  end
  t.equal(answers.read(("By induction the claim holds.\n"):rep(20)), nil)
end)

-- At this size a quadratic search would take minutes for each case.
t.test("any completion is checked in linear time", function()
  for _, piece in ipairs {
    "\\boxed{",
    "{",
    "(",
    " ",
    "\n",
    "1",
    "1,",
    "1, ",
    "1 ",
    "<<",
    "#",
    "answer is ",
    "<answer>",
    "\\frac{",
    "\\text{",
    "a",
    "\\a",
    "=",
    "*",
    "0",
    ",000",
    "sqrt(",
    "1 or ",
    ".",
  } do
    local run = piece:rep(1e5 / #piece)
    for _, text in ipairs { run .. "7x", "\\boxed{7" .. run .. "7}" } do
      t.equal({ piece, answers.gives_answer(text, "3") }, { piece, false })
    end
  end
end)

t.finish()
