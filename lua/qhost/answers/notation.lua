-- The many spellings of one answer: LaTeX, Markdown and Unicode, brought to one form.
local notation = {}

---Linear, which `match "^%s*(.-)%s*$"` isn't.
---@param text string
---@return string
function notation.trim(text)
  local first = text:find "%S"
  return first and text:match(".*%S", first) or ""
end

-- stylua: ignore
local CHARACTERS = {
  ["−"] = "-", ["–"] = "-", ["－"] = "-", ["×"] = "*", ["·"] = "*", ["÷"] = "/", ["≈"] = "=", ["＝"] = "=",
  ["≤"] = "\\le ", ["≥"] = "\\ge ", ["≠"] = "\\ne ", ["±"] = "\\pm ",
  ["π"] = "\\pi ", ["√"] = "\\sqrt ", ["∞"] = "\\infty ",
  ["²"] = "^2", ["³"] = "^3", ["°"] = " degrees ", ["％"] = "%", ["½"] = " 1/2", ["¼"] = " 1/4", ["¾"] = " 3/4",
  ["€"] = "", ["£"] = "", ["¥"] = "", ["₹"] = "", ["。"] = ". ", ["，"] = ", ", ["："] = ": ", ["！"] = "! ",
  ["“"] = '"', ["”"] = '"', ["\194\160"] = " ", ["\226\128\137"] = " ", ["\226\128\175"] = " ",
}

for digit = 0, 9 do
  CHARACTERS["\239\188" .. string.char(0x90 + digit)] = tostring(digit) -- full-width
end

-- stylua: ignore
local COMMANDS = {
  left = "", right = "", displaystyle = "", quad = " ", qquad = " ", dfrac = "\\frac", tfrac = "\\frac",
  times = "*", cdot = "*", div = "/", approx = "=", leq = "\\le", geq = "\\ge", neq = "\\ne", lt = "<", gt = ">",
}
-- stylua: ignore
local ESCAPES = {
  ["!"] = "", [","] = " ", [";"] = " ", [":"] = " ", ["$"] = "", ["%"] = "%",
  ["("] = "", [")"] = "", ["["] = "", ["]"] = "",
}
local COMPARISONS = { ["<="] = "\\le ", [">="] = "\\ge ", ["!="] = "\\ne " }
local FONTS = { text = " %s ", mbox = " %s ", textrm = " %s ", textbf = "%s", mathrm = " %s ", mathbf = "%s" }

---`text` without what only decorates it: delimiters, fonts, spacing, emphasis and currency signs.
---@param text string
---@return string
function notation.plain(text)
  text = text
    :gsub("[\194-\244][\128-\191]*", CHARACTERS)
    :gsub("<<[^<>]*>>", "") -- GSM8K's calculator
    :gsub("(%d)%*%*(%d)", "%1^%2")
    :gsub("%*%*", "")
    :gsub("\\(%p)", ESCAPES)
    :gsub("\\ ", " ")
    :gsub("\\(%a+)", COMMANDS)
    :gsub("\\(%a+) ?{([^{}]*)}", function(font, inner) return FONTS[font] and FONTS[font]:format(inner) end)
    :gsub("%^{?\\circ}?", " degrees ")
    :gsub("[<>!]=", COMPARISONS)
    :gsub("{,}", ",")
    :gsub("[$`&]", "")
    :gsub("[~%s]+", " ")
  return notation.trim(text)
end

---Plain text without a final full stop, and without quotes or emphasis around it.
---@param text string
---@return string
function notation.bare(text)
  text = text:gsub(" ?%.$", "")
  local _, inner = text:match "^([\"'*_])(.+)%1$"
  return inner and notation.trim((inner:gsub("%.$", ""))) or text
end

---Plain text in a form for comparing: `\frac12` is `\frac{1}{2}`, and a space counts only between digits.
---@param text string
---@return string
function notation.canonical(text)
  text = text
    :gsub("\\frac ?(%w) ?(%w)", "\\frac{%1}{%2}")
    :gsub("\\frac ?(%w){", "\\frac{%1}{")
    :gsub("(\\frac{[^{}]*})(%w)", "%1{%2}")
    :gsub("\\?sqrt ?%(([^()]*)%)", "\\sqrt{%1}")
    :gsub("\\sqrt ?(%d+)", "\\sqrt{%1}")
    :gsub("\\sqrt (%a)", "\\sqrt{%1}")
    :gsub("([_^]){(%w)}", "%1%2")
    :gsub("(%d) (%d)", "%1\0%2")
    :gsub(" ", "")
    :gsub("^%((%a)%)$", "%1") -- a choice
  return text:lower()
end

return notation
