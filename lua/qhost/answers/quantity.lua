-- A number with its unit, read from plain text (notation.plain) as a whole or not at all.
local units = require "qhost.answers.units"

local quantity = {}

---@class qhost.answers.Quantity
---@field value number
---@field digits? string of a decimal, with its sign and without zeros at either end; nil for a fraction
---@field exponent? integer the decimal is digits * 10 ^ exponent
---@field top? number of a fraction, an integer
---@field bottom? number
---@field unit? qhost.answers.Unit if it is a known one
---@field divisor? string of a rate

local EXACT_DIGITS = 15 -- that a Lua number always holds

---The unsigned decimal at `at`, such as 1,234.50, 1 000, 1'000 or India's 1,00,000.
---@param text string
---@param at integer
---@return string? digits
---@return integer exponent
---@return integer after
local function read_decimal(text, at)
  local whole, after = text:match("^(%d*)()", at)
  local mark = whole:find "^[1-9]%d?%d?$" and text:match("^[, ']", after)
  if mark then
    after = #whole < 3 and (text:match("^,%d%d(),%d%d%d", after) or text:match("^,%d%d,%d%d(),%d%d%d", after))
      or after
    while text:find("^" .. mark .. "%d%d%d%f[^%d/]", after) do
      after = after + 4
    end
    whole = text:sub(at, after - 1):gsub("%D", "")
  end
  local fraction = text:match("^%.(%d+)", after)
  if whole == "" and not fraction then return nil, 0, at end
  return whole .. (fraction or ""), fraction and -#fraction or 0, after + (fraction and #fraction + 1 or 0)
end

---A signed decimal that is all of `text`, as an integer that is exact, and a power of ten.
---@param text string
---@return number? integer, integer exponent
local function small_decimal(text)
  local sign, at = text:match "^ ?(%-?) ?()"
  local digits, exponent, after = read_decimal(text, at)
  if not digits or #digits > EXACT_DIGITS or not text:find("^ ?$", after) then return nil, 0 end
  return tonumber(sign .. digits), exponent
end

-- stylua: ignore
local FRACTIONS = {
  "^(%d*) ?\\frac ?{([^{}]*)} ?{([^{}]*)}()", "^(%d*) ?\\frac ?(%d) ?{([^{}]*)}()",
  "^(%d*) ?\\frac ?{([^{}]*)} ?(%d)()", "^(%d*) ?\\frac ?(%d) ?(%d)()", "^(%d+) (%d+)/(%d+)()",
}

---The fraction or mixed number at `at`, as two integers.
---@param text string
---@param at integer
---@return number? top, number bottom, integer after
local function read_fraction(text, at)
  local top, bottom, after = text:match("^([%d,.]+) ?/ ?(%-?[%d,.]+)()", at)
  local whole = ""
  for _, pattern in ipairs(FRACTIONS) do
    local found = { text:match(pattern, at) }
    if found[1] then
      whole, top, bottom, after = unpack(found)
    end
  end
  if not top then return nil, 0, at end
  local numerator, up = small_decimal(top)
  local denominator, down = small_decimal(bottom)
  if not numerator or not denominator or denominator == 0 or #whole > EXACT_DIGITS then return nil, 0, at end
  numerator, denominator = numerator * 10 ^ -down, denominator * 10 ^ -up
  if whole ~= "" and not (0 <= numerator and numerator < denominator) then return nil, 0, at end -- a product
  return (tonumber(whole) or 0) * denominator + numerator, denominator, after
end

local EXPONENTS =
  { "^[eE]([+-]?%d%d?%d?)()", "^ ?[*x] ?10%^{([+-]?%d%d?%d?)}()", "^ ?[*x] ?10%^(%-?%d%d?%d?)()" }

---@param sign string
---@param digits string
---@param exponent integer
---@return qhost.answers.Quantity
local function decimal(sign, digits, exponent)
  local first = digits:find "[1-9]"
  if not first then return { value = 0, digits = "0", exponent = 0 } end
  local kept = digits:match(".*[1-9]", first)
  exponent = exponent + #digits - (first - 1 + #kept)
  local value = tonumber(("%s%se%d"):format(sign, kept:sub(1, 30), exponent + math.max(#kept - 30, 0)))
  return { value = value or math.huge, digits = sign .. kept, exponent = exponent }
end

---@param text string plain
---@return qhost.answers.Quantity?
function quantity.read(text)
  for _ = 1, 2 do
    text = text:match "^%(([^,]*)%)$" or text:match "^%[([^,]*)%]$" or text:match "^{([^{}]*)}$" or text
  end
  local sign, at = text:match "^ ?([+-]?) ?()"
  local read ---@type qhost.answers.Quantity
  local top, bottom, after = read_fraction(text, at)
  if top then
    top = sign == "-" and -top or top
    read = { value = top / bottom, top = top, bottom = bottom } -- one division rounds equal fractions alike
  else
    local digits, exponent
    digits, exponent, after = read_decimal(text, at)
    if not digits then return nil end
    for _, pattern in ipairs(EXPONENTS) do
      local power, stop = text:match(pattern, after)
      exponent, after = exponent + (tonumber(power) or 0), stop or after
    end
    local scale, stop = text:lower():match("^ (%a+)()", after)
    if units.SCALES[scale] then
      exponent, after = exponent + units.SCALES[scale], stop
    end
    read = decimal(sign == "-" and "-" or "", digits, exponent)
  end
  local is_unit, unit = units.read(text:sub(after))
  local divisor, is_bare_rate = units.divisor(text:sub(after))
  read.unit, read.divisor = unit, divisor
  return (is_unit or is_bare_rate) and read or nil
end

---@param a qhost.answers.Quantity
---@param b qhost.answers.Quantity
---@return boolean
local function same_number(a, b)
  if a.digits and b.digits then return a.digits == b.digits and a.exponent == b.exponent end
  return a.value == b.value and math.abs(a.value) < 10 ^ EXACT_DIGITS
end

---@param percent qhost.answers.Quantity
---@return qhost.answers.Quantity
local function share(percent)
  local digits = percent.digits
  if not digits then return { value = percent.top / (100 * percent.bottom) } end
  return decimal(digits:match "^%-?", digits:match "%d+", percent.exponent - 2)
end

---A unit may be left out, but not changed. 25% is both 25 and 0.25.
---@param a qhost.answers.Quantity
---@param b qhost.answers.Quantity
---@return boolean
function quantity.equal(a, b)
  if a.divisor and b.divisor and a.divisor ~= b.divisor then return false end
  if a.unit and b.unit then return units.agree(a.unit, b.unit) and same_number(a, b) end
  if b.unit then
    a, b = b, a
  end
  return same_number(a, b) or (a.unit ~= nil and a.unit.name == "%" and same_number(share(a), b))
end

---Whether one only says the other again, in another unit or rounded: 90 minutes and 1.5 hours, 1/3 and 0.33.
---@param a qhost.answers.Quantity
---@param b qhost.answers.Quantity
---@return boolean
function quantity.restates(a, b)
  local from, to = a.unit or units.find "dollar", b.unit or units.find "dollar"
  ---@cast from qhost.answers.Unit
  ---@cast to qhost.answers.Unit
  local value = from.kind == to.kind and a.value * from.size / to.size or a.value
  local rounding = a.top and b.exponent and b.exponent < 0 and 10 ^ b.exponent or 1e-12 * math.abs(value)
  return quantity.equal(a, b) or math.abs(value - b.value) < rounding
end

return quantity
