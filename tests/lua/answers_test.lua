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
      { "[THINK]\\boxed{3}[/THINK]4", "4", false, "3" },
      { "<|begin_of_thought|>\\boxed{3}", false, "3" },
      { "<|channel|>analysis<|message|>\\boxed{3}<|end|><|channel|>final<|message|>4", "4", false, "3" },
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
    "1 or maybe 2",
    "2, or 3",
    "2 eggs or 3 eggs",
    "2 (or 3)",
    "2; 3",
    "1 to 2",
    "2 or more",
    "more than 2",
    "negative 2",
    "minus 2",
    "2 plus 1",
    "3 times 2",
    "2 divided by 3",
    "1 out of 2",
    "the square root of 2",
    "2 and a half",
    "5 mod 2",
    "2 xy",
    "2 sin x",
    "2/ab",
    "ab + 2",
    "2 a^2",
    "2 (x + 1)",
    "exp(2)",
    "arctan 2",
    "3 : 2",
    "3! + 2",
    "2α",
    "2⅓",
    "2⁴",
    "2⁻¹",
    "2₃",
    "∛2",
    "3 ⋅ 2",
    "1⁄2",
    "1＋2",
    "‑2",
    "x ⩽ 2",
    "2万",
    "负2",
    "2M",
    "2 millions",
    "2.\\overline{3}",
    "2 hours 30 minutes",
    "2'3\"",
    "x = 1; y = 2",
    "3\\frac{-2}{2}",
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

t.test(
  "boxes that are listed are one answer",
  function()
    check {
      { "$\\boxed{1}$ or $\\boxed{2}$", false, "1", "2" },
      { "The roots are \\(\\boxed{1}\\) and \\(\\boxed{2}\\).", "2, 1", false, "2" },
      { "\\boxed{2}", false, "The roots are $\\boxed{1}$ and $\\boxed{2}$." },
      { "\\boxed{1+\\boxed{2}}", false, "2" },
      { "\\boxed{\\boxed{2}}", "2", "So $x = \\boxed 2$, as in figure 3." },
      { "<answer>1\n2</answer>", false, "2" },
    }
  end
)

t.test("a box that is an operand earns nothing by itself", function()
  -- stylua: ignore
  for _, around in ipairs {
    "\\frac{@}{3}", "\\dfrac{1}{@}", "\\frac{ @ }{3}", "\\frac{\\text{all eggs}}{@}", "\\frac{1}{\n@\n}",
    "\\frac{\n1\n}{\n@\n}", "\\frac{1}\n{@}", "{1 \\over @}", "\\sqrt{@}", "\\sqrt[3]{@}", "\\sqrt[@]{5}", "√@",
    "\\binom{5}{@}", "3^{@}", "3^@", "@^3", "{@}^3", "@²", "a_{@}", "@/3", "1/@", "1 / @", "@ + 1", "x + @",
    "5 - @", "3 +\n@", "@\n+ 3", "-@", "\\pm @", "3 \\times @", "@ \\cdot 3", "@ x 3", "@\\pi", "@ \\pi", "@x", "y@",
    "@\\sqrt{3}", "@\\frac{1}{3}", "@ 1/3", "1@", "@0", "@.5", "0.@", "@,000", "@:3", "3(@)", "(@)^2", "@(x + 1)",
    "(@, 3)", "[1, @)", "\\{1, @\\}", "|@|", "f(@)", "\\log @", "\\sin(@)", "\\lfloor @ \\rfloor", "@ + 3 = 5",
    "y = 3 + @", "\\boxed{1} + @", "\\begin{pmatrix} 1 & @ \\end{pmatrix}", "@ million", "@ squared",
    "@ and a half", "3 plus @", "@ divided by 3", "the square root of @", "negative @", "not @",
    "@ hours 30 minutes", "\\mathbf{@} + 1",
  } do
    for _, box in ipairs { "\\boxed{2}", "\\fbox{2}", "<|begin_of_box|>2<|end_of_box|>" } do
      for _, frame in ipairs { "%s", "So we get $%s$.", "Thus\n\\[\n%s\n\\]\nDone.", "<answer>%s</answer>" } do
        check { { frame:format((around:gsub("@", box))), false, "2" } }
      end
    end
  end
  check {
    { "\\frac{\\boxed{1}}{\\boxed{2}}", "1/2", false, "1", "2" },
    { "It is $-\\boxed{2}$.", "-2" },
    { "A = \\boxed{2}\\pi", "2\\pi" },
    { "\\boxed{2} million", "2000000" },
    { "2\\boxed{x+1}", "2(x+1)", false, "x+1", "2x+1" },
    { "$\\boxed{5}!$", false, "5" },
    { "\\boxed 2/3", false, "2" },
    { "\\frac{" .. ("1 + "):rep(500) .. "1}{\\boxed{2}}", false, "2" },
    { "\\boxed{6}", "It is $x^2 + \\boxed{6}x$, so that is the coefficient." }, -- a reference's box is its answer
  }
end)

t.test("a box that is no operand is the answer", function()
  -- stylua: ignore
  for _, around in ipairs {
    "1 + 1 = @", "1+1=@", "@ = 1 + 1", "x &= @ \\\\", "\\frac{4}{2} \\approx @", "n \\ge @", "9 \\equiv @ \\pmod{7}",
    "x = 1, y = @", "2^1, or @", "On day 3, @", "@, 3 more than before", "@ and 3 are left", "2 @", "(B) @",
    "@ (2 eggs)", "(@)", "(so she has @ left)", "**@**", "*@*", "- @", "* @", "1. @", "Answer - @", "Answer:@",
    "@ - the total", "=> @", "-> @", "\\Longrightarrow @", "It is@", "@eggs", "@ eggs a day", "@/day", "@-year",
    "@\\text{ cm}^2", "@^\\circ", "@\\%", "\\$@", "@!", "@. 3 are left.", "@\n- 3 are red", "Sums:\n---\n@\n---",
    "| Total | @ |", '{"answer": "@"}', "\\text{It is @}", "{\\bf Answer @}", "\\color{red}{@}", "\\Huge @",
    "\\textbf{So $\\frac{4}{2} = @$}", "\\begin{array}{c} @ \\end{array}", "\\begin{center}@\\end{center}",
    "@ \\quad \\blacksquare", "@ \\tag{1}", "@ ∎", "@ ✓", "答案是@。", "@ times", "#### @", "Step 3: @",
  } do
    check { { around:gsub("@", "\\boxed{2}"), "2" }, { around:gsub("@", "\\boxed{x+1}"), "x+1" } }
  end
end)

t.test("a currency sign is a unit", function()
  local dollars = {
    "$18",
    "\\$18",
    "$\\$18$",
    "US$18",
    "USD 18",
    "18 dollars",
    "#### $18",
    "\\$\\boxed{18}",
    "\\boxed{\\$\\,18.00}",
    "\\boxed{\\text{\\$}18}",
    "The answer is $18.",
    "At $2 each, she makes 9 * $2 = $18.",
  }
  local others = {
    "18 cents",
    "18¢",
    "\\boxed{18 \\text{ cents}}",
    "18 pennies",
    "18 dimes",
    "€18",
    "18 €",
    "£18",
    "18 euros",
    "₹18",
    "18%",
    "18 kg",
  }
  for _, price in ipairs(dollars) do
    check { { price, "18", "$18$", unpack(dollars) }, { "18", price }, { price, false, unpack(others) } }
    for _, other in ipairs(others) do
      check { { other, false, price } }
    end
  end
  check {
    { "$\\boxed{18}$ cents", "18", "18 cents", false, "$18" },
    { "\\boxed{2} \\text{ hours}", "2", false, "2 days" },
    { "So it is $18$.", "18 cents" },
    { "$$18$$", "18 cents" },
    { "$\\boxed{18}$", "18 cents" },
    { "It takes $36 / $2 = 18", "18 hours" },
    { "18 cents, or $0.18", "$0.18", false, "$18" },
    { "It is 25%.", false, "$0.25" },
    { "It is $2 million.", "2,000,000 dollars", false, "€2 million" },
    { "3 cents, 4 cents", false, "$3, $4" },
    { "£18", "18 pounds" },
  }
end)

t.test(
  "an answer may be said twice, in forms that agree",
  function()
    check {
      { "The answer is 1/2 (or 50%).", "0.5" },
      { "It takes 120 minutes, or 2 hours.", "120", "2" },
      { "It takes 100 minutes, or 2 hours.", false, "100", "2" },
      { "\\boxed{\\frac{1}{3} \\approx 0.333}", "1/3", "0.333" },
      { "\\boxed{\\frac{1}{3} = 0.9}", false, "1/3" },
      { "It is 2.67, or about 3.", "3", false, "2.67" },
      { "The answer is $18\\pi \\approx 56.5$.", "18\\pi" },
    }
  end
)

t.test(
  "a sentence's answer is told from its other numbers",
  function()
    check {
      { "She makes $18 (9 eggs at $2 each).", "18", false, "2" },
      { "So she has **18** eggs after 3 days.", "18", false, "3" },
      { "For **3** days she needs 18 eggs.", "18", false, "3" },
      { "Answer: After 3 days, she has 18 eggs.", "18", false, "3" },
      { "Answer: She sells 9 eggs at $2, so 9 * 2 = 18.", "18", false, "9" },
      { "Answer:\n1. She has 9.\n2. She makes $18.", "18", false, "1" },
      { "Answer: 16 - 7 = 9 eggs.\n9 * 2 = 18", "18", false, "9" },
      { "#### 3.\n9 * 2 = 18", "18", false, "3" },
      { "#### 18 dollars\nThat took 3 steps.", "18", false, "3" },
      { "In 2006, 9*2=18 kids came.", "18" },
      { "It rose from 9 to 18.", "18" },
      { "Total profit - $18", "18", false, "-18" },
      { "The answer is $18 over 2 weeks.", "18" },
      { "\\[ 3 +\n18 \\]", false, "18" },
    }
  end
)

t.test("what decorates an answer is passed over", function()
  for _, completion in ipairs {
    '{"work": "9 * 2", "answer": "18"}',
    "The answer is *18*.",
    "The answer is [[18]]",
    "<SOLUTION>18</SOLUTION>",
    "#### 18<|im_end|>",
    "\\boxed{\\color{red}{\\boldsymbol{18}}}",
    "\\boxed{\\text{The answer is } 18}",
    "\\boxed{US\\$18}",
    "\\boxed{18\\,\\mathrm{m\\,s^{-1}}}",
    "\\boxed{18 \\text{ N}}",
    "\\boxed{18 \\text{ élèves}}",
    "\\begin{aligned} x &= 9 \\times 2 \\\\ &= 18 \\end{aligned}",
    "The area is 18 units².",
    "He buys 18 T-shirts.",
    "9×2＝18（个）",
    "１.８ × 10¹",
  } do
    check { { completion, "18", false, "2" } }
  end
end)

t.test(
  "a unit's power, divisor and scale count",
  function()
    check {
      { "\\boxed{18 cm^3}", "18 cm", false, "18 cm^2" },
      { "It is 18 km/s", "18 km", false, "18 km per hour" },
      { "\\boxed{\\$18 \\text{ per hour}}", "18", "$18", "18/hr", false, "18 dollars per day", "18 cents" },
      { "\\boxed{18}", "18 per day", "$18/day", false, "18 per thousand", "18/ab" },
      { "It is 18℉", "18°", false, "18 °C" },
      { "\\boxed{18\\pi \\text{ cm}^2}", "18\\pi", false, "18\\pi m^2", "18" },
    }
  end
)

t.test(
  "tuples keep their order and brackets, and sets don't",
  function()
    check {
      { "\\boxed{(0.5, 3)}", "(\\frac{1}{2},3)", false, "(3, 0.5)", "[0.5, 3)", "0.5, 3" },
      { "\\boxed{(1,200)}", "(1, 200)", false, "1200" },
      { "\\boxed{x \\in (2, +\\infty)}", "(2,\\infty)" },
      { "It is (−∞, 2) ∪ (3, ∞).", "(-\\infty, 2) \\cup (3, \\infty)", false, "(3, \\infty)" },
      { "The answer is 3, 5, and 7.", "\\{7,5,3\\}", false, "3, 5", "3, 3, 7" },
      { "\\boxed{y=2, x=1}", "x=1, y=2", false, "x=2, y=1" },
      {
        "\\boxed{\\begin{bmatrix}12&3\\\\4&5\\end{bmatrix}}",
        "\\begin{pmatrix} 12 & 3 \\\\ 4 & 5 \\end{pmatrix}",
      },
      { "\\boxed{\\begin{pmatrix}12&3\\end{pmatrix}}", false, "\\begin{pmatrix}1&23\\end{pmatrix}" },
    }
  end
)

t.test(
  "a formula is compared whole, however it is typed",
  function()
    check {
      { "The answer is sqrt(3)/2.", "\\frac{\\sqrt{3}}{2}" },
      { "\\boxed{1/2x}", false, "\\frac{1}{2x}" },
      { "\\boxed{1+x/2}", false, "\\frac{1+x}{2}" },
      { "\\boxed{2 \\cdot \\frac{x}{2}}", false, "2\\frac{x}{2}y" },
      { "It is 2¹⁰.", "2^{10}", false, "2^{1}0", "2" },
      { "\\boxed{2x}", "f(x) = 2x", false, "2X+1", "x" },
      { "\\boxed{2r + R}", false, "2R + r" },
      { "It is 1 + x", false, "x" },
      { "It is \\sin x+y", false, "x+y" },
      { "So the sum is $p - q$.", "p-q" },
      { "\\boxed{1}", false, "\\sin x + \\cos x = 1", "xy + 2 = 1" },
      { "The answer is $5!$.", "5!", false, "5" },
      { "The answer is 8.33...", false, "8.33" },
    }
  end
)

t.test("a choice is one letter", function()
  for _, completion in ipairs {
    "\\boxed{\\textbf{(C)}\\ 12}",
    "Answer: C - Paris",
    "The answer is C because Paris is the capital.",
    "A. wrong\nC. right\n\nThe correct option is (C) Paris.",
    "Option C is correct.",
    "C. Paris",
  } do
    check { { completion, "C", "(C)", "\\textbf{(C)}\\ 12", false, "A" } }
  end
  for _, completion in ipairs {
    "The answer is A and C.",
    "The answer is (C) or D.",
    "The answer is (A) vitamin C.",
    "A B C",
    "C. 12\nD. 13",
    "Option C is incorrect.",
  } do
    check { { completion, false, "C" } }
  end
  check {
    { "\\boxed{12}", "\\textbf{(C)}\\ 12" },
    { "\\boxed{\\textbf{(D)}\\ 12}", "12", false, "\\textbf{(C)}\\ 12" },
    { "I think that it is a", false, "A" },
  }
end)

t.test(
  "words count unless they are denied or one of several",
  function()
    check {
      { "The answer is yes, because 7 is prime.", "yes" },
      { "Therefore, ZÜRICH", "Zürich" },
      { "It is rock and roll.", "rock and roll", false, "roll" },
      { "That isn't true.", false, "true" },
      { "yes/no", false, "yes", "no" },
      { "Rome, Berlin, Paris", false, "Paris" },
      { "It is neither odd nor even.", false, "even" },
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
  t.equal({ answers.read "#DIV/0!" or false, answers.read "NaN" or false }, { false, false })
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
    "\\boxed{1}, ",
    "\\boxed{1}",
    "²",
    "(a) ",
    "**1** ",
    "1 m ",
    "Round ",
    "<a",
    "_",
    "x = ",
    "$1",
    "$1 ",
    "€",
    "\\begin{",
  } do
    local run = piece:rep(1e5 / #piece)
    for _, text in ipairs { run .. "7x", "\\boxed{7" .. run .. "7}", run .. "\\boxed{7}" } do
      t.equal({ piece, answers.gives_answer(text, "3") }, { piece, false })
    end
  end
end)

t.finish()
