-- A number with its unit, read from plain text (notation.plain) as a whole or not at all.
local quantity = {}

---@class qhost.answers.Quantity
---@field value number
---@field digits? string of a decimal, with its sign and without zeros at either end; nil for a fraction
---@field exponent? integer the decimal is digits * 10 ^ exponent
---@field unit? string if it is a known one

local EXACT_DIGITS = 15 -- that a Lua number always holds

---Each known unit's spellings, by the first of them.
---@type table<string, string>
local UNITS = {}
for spellings in
  ([[
  % percent, degree deg, dollar usd, cent, euro, mm millimeter millimetre, cm centimeter centimetre, m meter metre,
  km kilometer kilometre, inch inches, ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, lb pound,
  oz ounce, ml milliliter millilitre, l liter litre, gal gallon, s sec second, min minute, h hr hour, day, week,
  month, yr year, mph, am, pm, th st nd rd]]):gmatch "[^,]+"
do
  for spelling in spellings:gmatch "%S+" do
    UNITS[spelling] = spellings:match "%S+"
    if #spelling > 1 then UNITS[spelling .. "s"] = UNITS[spelling] end
  end
end
local SCALES = { hundred = 2, thousand = 3, million = 6, billion = 9, trillion = 12 }

---Words that change the number before them, so that they are no unit.
---@type table<string, true>
local MODIFIERS = {}
for word in
  ([[pi sqrt squared cubed factorial half halves third thirds quarter fourths fifths tenths
  hundredths hundred thousand million billion trillion]]):gmatch "%S+"
do
  MODIFIERS[word] = true
end

---Whether `word` belongs to a number that it follows in a sentence.
---@param word string
---@return boolean
function quantity.follows_number(word) return (UNITS[word:lower()] or MODIFIERS[word:lower()]) ~= nil end

---The unsigned decimal at `at`, such as 1,234.50 or 1 000.
---@param text string
---@param at integer
---@return string? digits
---@return integer exponent
---@return integer after
local function read_decimal(text, at)
  local whole, after = text:match("^(%d*)()", at)
  local mark = whole:find "^[1-9]%d?%d?$" and text:match("^[, ]", after)
  if mark then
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

---The fraction or mixed number at `at`. One division of exact integers rounds equal fractions alike.
---@param text string
---@param at integer
---@return number? value, integer after
local function read_fraction(text, at)
  local top, bottom, after = text:match("^([%d,.]+) ?/ ?(%-?[%d,.]+)()", at)
  local whole = ""
  for _, pattern in ipairs(FRACTIONS) do
    local found = { text:match(pattern, at) }
    if found[1] then
      whole, top, bottom, after = unpack(found)
    end
  end
  if not top then return nil, at end
  local numerator, up = small_decimal(top)
  local denominator, down = small_decimal(bottom)
  if not numerator or not denominator or denominator == 0 or #whole > EXACT_DIGITS then return nil, at end
  numerator, denominator = numerator * 10 ^ -down, denominator * 10 ^ -up
  return ((tonumber(whole) or 0) * denominator + numerator) / denominator, after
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

---What follows a number must be words, as in "km per hour" or "cm^2". A letter alone is a variable, and so are
---letters that touch the number, unless they are a known unit.
---@param tail string
---@return boolean is_unit, string? unit
local function read_unit(tail)
  tail = tail:lower():gsub("(%a) ?%^{?[23]}?", "%1"):gsub("([ap])%.m%.?", "%1m")
  local first = tail:match "^ ?([%a%%]+)"
  if tail == "" or tail:find "^ ?[\128-\255]+$" then return true end
  if not first or tail:find "[^%a%% /.'-]" or tail:find " %-" then return false end
  for word in tail:gmatch "%a+" do
    if MODIFIERS[word] or word == "or" then return false end
  end
  return UNITS[first] ~= nil or (#first > 1 and tail:find "^ " ~= nil), UNITS[first]
end

---@param text string plain
---@return qhost.answers.Quantity?
function quantity.read(text)
  text = text:match "^%((.*)%)$" or text:match "^{([^{}]*)}$" or text
  local sign, at = text:match "^ ?([+-]?) ?()"
  local read ---@type qhost.answers.Quantity
  local fraction, after = read_fraction(text, at)
  if fraction then
    read = { value = sign == "-" and -fraction or fraction }
  else
    local digits, exponent
    digits, exponent, after = read_decimal(text, at)
    if not digits then return nil end
    for _, pattern in ipairs(EXPONENTS) do
      local power, stop = text:match(pattern, after)
      exponent, after = exponent + (tonumber(power) or 0), stop or after
    end
    local scale, stop = text:lower():match("^ (%a+)()", after)
    if SCALES[scale] then
      exponent, after = exponent + SCALES[scale], stop
    end
    read = decimal(sign == "-" and "-" or "", digits, exponent)
  end
  local is_unit, unit = read_unit(text:sub(after))
  read.unit = unit
  return is_unit and read or nil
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
  if not digits then return { value = percent.value / 100 } end
  return decimal(digits:match "^%-?", digits:match "%d+", percent.exponent - 2)
end

---A unit may be left out, but not changed. 25% is both 25 and 0.25.
---@param a qhost.answers.Quantity
---@param b qhost.answers.Quantity
---@return boolean
function quantity.equal(a, b)
  if a.unit and b.unit then return a.unit == b.unit and same_number(a, b) end
  if b.unit then
    a, b = b, a
  end
  return same_number(a, b) or (a.unit == "%" and same_number(share(a), b))
end

return quantity
