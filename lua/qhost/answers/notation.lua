-- The many spellings of one answer: LaTeX, Markdown and Unicode, brought to one form.
local native = require "qhost.native.tokenizer"
local trim = require("qhost.text").trim

local notation = {}

local WIDE = "[\194-\244][\128-\191]*" -- a character beyond ASCII

---@param words string
---@return table<string, true>
function notation.set(words)
  local set = {}
  for word in words:gmatch "%S+" do
    set[word] = true
  end
  return set
end

---@param text string
---@return string
function notation.lower(text)
  return text:find "[\128-\255]" and native.change_case(native.repair(text), false) or text:lower()
end

---What each bracket adds to the depth of nesting.
notation.DEPTHS = { ["{"] = 1, ["("] = 1, ["["] = 1, ["}"] = -1, [")"] = -1, ["]"] = -1 }

---Words that are mathematics: functions, and the products that are often written without a sign.
notation.NAMES = notation.set [[sqrt pi sin cos tan cot csc arcsin arccos arctan sinh cosh tanh log ln exp
  ab ac bc abc ax bx mn pq xy xz yz xyz]]

-- stylua: ignore
local CHARACTERS = {
  ["−"] = "-", ["–"] = "-", ["‐"] = "-", ["‑"] = "-", ["×"] = "*", ["·"] = "*", ["⋅"] = "*", ["∙"] = "*",
  ["÷"] = "/", ["⁄"] = "/", ["∕"] = "/", ["≈"] = "=", ["≤"] = "\\le ", ["⩽"] = "\\le ", ["≥"] = "\\ge ",
  ["⩾"] = "\\ge ", ["≠"] = "\\ne ", ["±"] = "\\pm ", ["∪"] = "\\cup ", ["∩"] = "\\cap ", ["∈"] = "\\in ",
  ["π"] = "\\pi ", ["√"] = "\\sqrt ", ["∞"] = "\\infty ", ["∴"] = "=>", ["→"] = "=>", ["⇒"] = "=>",
  ["°"] = " degrees ", ["℃"] = " degrees C", ["℉"] = " degrees F", ["¢"] = " cents ", ["…"] = "...",
  ["€"] = "", ["£"] = "", ["¥"] = "", ["￥"] = "", ["₹"] = "", ["“"] = '"', ["”"] = '"', ["’"] = "'",
  ["\194\160"] = " ", ["\226\128\137"] = " ", ["\226\128\175"] = " ", ["\226\128\139"] = "",
  ["⁻"] = "\1-\2",
}
for code = 0x21, 0x7E do -- full-width
  local offset = code - 0x20
  CHARACTERS[string.char(0xEF, 0xBC + math.floor(offset / 64), 0x80 + offset % 64)] = string.char(code)
end
for mark, ascii in ("。. ，, 、, ：: ；; ！!"):gmatch("(" .. WIDE .. ")(%p)") do
  CHARACTERS[mark] = ascii .. " "
end
for raised, digit, lowered in
  ("⁰0₀ ¹1₁ ²2₂ ³3₃ ⁴4₄ ⁵5₅ ⁶6₆ ⁷7₇ ⁸8₈ ⁹9₉"):gmatch "(%S-)(%d)(%S+)"
do
  CHARACTERS[raised], CHARACTERS[lowered] = "\1" .. digit .. "\2", "_" .. digit -- a run of \1..\2 is one power
end
for sign, fraction in
  ("½1/2 ⅓1/3 ⅔2/3 ¼1/4 ¾3/4 ⅕1/5 ⅖2/5 ⅗3/5 ⅘4/5 ⅙1/6 ⅚5/6 ⅛1/8 ⅜3/8 ⅝5/8 ⅞7/8"):gmatch "(%S-)(%d/%d)"
do
  CHARACTERS[sign] = " " .. fraction
end

---Chinese and Japanese numerals that scale the digits before them.
local POWERS = { ["百"] = 2, ["千"] = 3, ["万"] = 4, ["萬"] = 4, ["亿"] = 8, ["億"] = 8 }

-- stylua: ignore
local COMMANDS = {
  quad = " ", qquad = " ", dfrac = "\\frac", tfrac = "\\frac", cfrac = "\\frac", nicefrac = "\\frac", over = "/",
  times = "*", cdot = "*", div = "/", approx = "=", leq = "\\le", leqslant = "\\le", geq = "\\ge",
  geqslant = "\\ge", neq = "\\ne", lt = "<", gt = ">", degree = " degrees ", ldots = "...", dots = "...",
  Rightarrow = "=>", rightarrow = "=>", implies = "=>", therefore = "=>", lor = " or ", land = " and ",
}
for name in
  pairs(
    notation.set "left right bigl bigr Bigl Bigr big Big displaystyle large Large LARGE huge Huge bf rm euro pounds textdollar"
  )
do
  COMMANDS[name] = ""
end
-- stylua: ignore
local ESCAPES = {
  ["!"] = "", [","] = " ", [";"] = " ", [":"] = " ", ["$"] = "", ["%"] = "%",
  ["("] = "", [")"] = "", ["["] = "", ["]"] = "", ["\\"] = " ; ",
}
local COMPARISONS = { ["<="] = "\\le ", [">="] = "\\ge ", ["!="] = "\\ne " }
local UPRIGHT = notation.set "text mbox textrm textnormal mathrm operatorname"
local EMPHATIC =
  notation.set "textbf mathbf textsf mathsf boldsymbol bm textit mathit emph texttt underline boxed fbox"

---@param command string
---@param inner string
---@return string?
local function without_font(command, inner)
  if command == "color" or command == "textcolor" then return "" end
  return UPRIGHT[command] and " " .. inner .. " " or EMPHATIC[command] and inner or nil
end

---@param text string
---@return string
local function in_ascii(text)
  if not text:find "[\128-\255]" then return text end
  text = text
    :gsub(
      "(%d) ?(" .. WIDE .. ")",
      function(digit, sign) return POWERS[sign] and digit .. "e" .. POWERS[sign] end
    )
    :gsub("负 ?(%d)", "-%1")
    :gsub(WIDE, CHARACTERS)
    :gsub("\2\1", "")
    :gsub("\1([-%d]+)\2", "^{%1}")
  return text
end

---`text` without what only decorates it: delimiters, tags, fonts, spacing, emphasis and currency signs.
---@param text string
---@return string
function notation.plain(text)
  text = in_ascii(text)
    :gsub("<<[^<>]*>>", "") -- GSM8K's calculator
    :gsub("<|[%w_]+|>", " ")
    :gsub("</?%a[%w_]*>", " ")
    :gsub("%f[%a]US ?\\?%$", "")
    :gsub("(%d)!( ?[-+*/$\\])", "%1\\factorial %2")
    :gsub("\\factorial  ?%*%*", "!") -- an exclamation in bold
    :gsub("(%d ?)%*%*( ?%d)", function(a, b) return #a == #b and a .. "^" .. b or nil end)
    :gsub("(%f[%w]%a)%*%*(%d)", "%1^%2")
    :gsub("%*%*", "")
    :gsub("__", "")
    :gsub("\\\\(%a%a%a)", "\\%1") -- escaped twice
    :gsub("\\%a+{(%a+)%*?}", { align = "", aligned = "", equation = "", gather = "" })
    :gsub("\\(%p)", ESCAPES)
    :gsub("\\ ", " ")
    :gsub("\\(%a+)", COMMANDS)
    :gsub("%^{?\\circ}?", " degrees ")
    :gsub("%^{(%-?%d)}", "^%1\3")
    :gsub("{,}", ",")
    :gsub("\\(%a+) ?{([^{}]*)}", without_font)
    :gsub("\\(%a+) ?{([^{}]*)}", without_font)
    :gsub("\3(%d?)", function(digit) return digit == "" and "" or " " .. digit end)
    :gsub("[<>!]=", COMPARISONS)
    :gsub("&? ?= ?&", "=")
    :gsub("& ?=", "=")
    :gsub("[$`]", "")
    :gsub("[~%s]+", " ")
    :gsub("%f[%a]USD ?(%d)", "%1")
    :gsub("%f[%a]Rs%.? ?(%d)", "%1")
  return trim(text)
end

---Plain text without a final full stop, and without quotes or emphasis around it.
---@param text string
---@return string
function notation.bare(text)
  text = text:gsub(" ?%.$", "")
  local _, inner = text:match "^([\"'*_])(.+)%1$"
  return inner and trim((inner:gsub("%.$", ""))) or text
end

---A formula that is one simple fraction, written with a slash.
---@param text string without spaces
---@return string
local function with_slash(text)
  local sign, top, bottom = text:match "^(%-?)\\frac(%b{})(%b{})$"
  if not top then return text end
  top, bottom = top:sub(2, -2), bottom:sub(2, -2)
  local is_atom = bottom:find "^%d+$"
    or bottom:find "^%a$"
    or bottom:find "^\\%a+$"
    or bottom:find "^\\sqrt{%w+}$"
  return is_atom and not top:find("[-+/]", 2) and sign .. top .. "/" .. bottom or text
end

---Plain text in a form for comparing: `\frac12` is `\frac{1}{2}`, and a space counts only between digits. Letter
---case counts only in a formula's variables and commands.
---@param text string
---@return string
function notation.canonical(text)
  local is_formula = text:find "[\\^_=+*/]"
  text = text
    :gsub("%f[%a]([ap])%.m%.?", "%1m")
    :gsub("\\?%a%a+", function(word) return word:sub(1, 1) ~= "\\" and word:lower() or nil end)
    :gsub(
      "%f[%a\\]%a+",
      { pi = "\\pi", sqrt = "\\sqrt", sin = "\\sin", cos = "\\cos", log = "\\log", ln = "\\ln" }
    )
    :gsub("\\factorial", "!")
    :gsub("{bmatrix}", "{pmatrix}")
    :gsub("\\frac ?(%w) ?(%w)", "\\frac{%1}{%2}")
    :gsub("\\frac ?(%w){", "\\frac{%1}{")
    :gsub("\\sqrt ?%(([^()]*)%)", "\\sqrt{%1}")
    :gsub("\\sqrt ?(%d+)", "\\sqrt{%1}")
    :gsub("\\sqrt (%a)", "\\sqrt{%1}")
    :gsub("^(%-?\\frac%b{})(%w)$", "%1{%2}")
    :gsub("(\\frac{[^{}]*})(%w)", "%1{%2}")
    :gsub("%^(%-?%d+)", "^{%1}")
    :gsub("([_^])(%w)", "%1{%2}")
    :gsub("(\\%a+) ?%((%a)%)", "%1 %2")
    :gsub("(%d) (%d)", "%1\0%2")
    :gsub(" ", "")
    :gsub("%*(\\?%a%a?)", function(factor) return factor ~= "\\fr" and factor or nil end)
    :gsub("^%+\\infty", "\\infty")
    :gsub("^%((%a)%)$", "%1") -- a choice
  return is_formula and with_slash(text) or notation.lower(text)
end

return notation
