-- The words that follow a number: its unit, or a word that makes it another number.
local notation = require "qhost.answers.notation"

local units = {}

---@class qhost.answers.Unit
---@field name string its first spelling
---@field kind integer units of one kind measure the same thing
---@field size number beside the others of its kind
---@field details? string[] what tells cm^2 from cm^3, and km/h from km/s

---One line for each kind: each unit's size, then its spellings. Percent and cents are both hundredths of a number.
local TABLE = [[
  0.01 % percent, 0.01 cent penny pennies pence, 0.05 nickel, 0.1 dime, 0.25 quarter, 1 dollar usd, 1 euro
  1 yen yuan
  1 rupee
  1 s sec second, 60 min minute, 3600 h hr hour, 86400 day, 604800 week
  1 month, 12 yr year
  1 mm millimeter millimetre, 10 cm centimeter centimetre, 1e3 m meter metre, 1e6 km kilometer kilometre
  1 inch inches, 12 ft foot feet, 36 yd yard, 63360 mi mile
  1 mg milligram, 1e3 g gram, 1e6 kg kilogram
  1 oz ounce, 16 lb pound
  1 ml milliliter millilitre, 1e3 l L liter litre
  1 gal gallon
  1 degree deg
  1 mph
  1 am, 0 pm
  1 th st nd rd
  1 kb, 1e3 mb, 1e6 gb]]

---@type table<string, qhost.answers.Unit>
local KNOWN = {}
for kind, line in TABLE:gmatch "()([^\n]+)" do
  for size, spellings in line:gmatch "(%d%S*) ([^,]+)" do
    local unit = { name = spellings:match "%S+", kind = kind, size = tonumber(size) }
    for spelling in spellings:gmatch "%S+" do
      KNOWN[spelling] = unit
      if #spelling > 1 then KNOWN[spelling .. "s"] = unit end
    end
  end
end
local SYMBOLS = notation.set "A C F J K N V W" -- after a space; touching the number, they are variables
local SHORT_WORDS = notation.set "at by in of on sq"

---Powers of ten.
units.SCALES = { hundred = 2, thousand = 3, lakh = 5, million = 6, crore = 7, billion = 9, trillion = 12 }

---Words that change the number before them, so that they are no unit.
local MODIFIERS = notation.set [[squared cubed factorial halves thirds fourths fifths tenths hundredths
  hundreds thousands millions billions k M B]]

---Words that make one expression of the numbers beside them.
units.OPERATORS = notation.set "plus minus times over mod modulo remainder"

---@param word string
---@return qhost.answers.Unit?
function units.find(word) return KNOWN[#word > 1 and word:lower() or word] end

---@param word string
---@return boolean
local function modifies(word)
  return MODIFIERS[word] or units.SCALES[word:lower()] ~= nil or notation.NAMES[word] == true
end

---Whether `word` belongs to a number that it follows in a sentence.
---@param word string
---@return boolean
function units.follows_number(word)
  return units.find(word) ~= nil or modifies(word) or word:find "^units?$" ~= nil
end

---Whether text has a sign that is mathematics, and no word: an operator, a fraction or a Greek letter alone.
---@param text string
---@return boolean
local function has_symbol(text)
  return (text:find "\226[\129-\175]" or text:find "^ ?[\206\207][\128-\191]$" or text:find "负") ~= nil
end

---What follows a number must be words, as in "km per hour" or "cm^2". A letter alone is a variable, and so are
---letters that touch the number, unless they are a known unit.
---@param tail string
---@return boolean is_unit
---@return qhost.answers.Unit? unit if it is a known one
function units.read(tail)
  if tail == "" then return true end
  tail = tail:gsub("^ %((%a%a%a[%a ]*)%)$", " %1")
  if has_symbol(tail) then return false end
  if tail:find "^ ?[\128-\255][^%w]*$" then return true end
  tail = tail:gsub("([apAP])%.[mM]%.?", "%1m"):gsub("per cent", "percent"):gsub(" per ", "/")
  tail = tail:gsub("(%a) squared", "%1^2"):gsub("(%a) cubed", "%1^3"):gsub(" ?([/^]) ?", "%1")
  local words = tail:gsub("(%a)%^%-?[123]", "%1")
  local first = words:match "^ ?([%a%%\128-\255]+)"
  if not first or words:find "[^%a%%\128-\255 /.'-]" or words:find " %-" then return false end
  for word in words:gmatch "[%a\128-\255]+" do
    local is_variable = word:find "^[b-z]$" and not KNOWN[word] and not words:find(word .. "%-%a")
    local is_operator = units.OPERATORS[word] and word ~= "times" and word ~= "over" and word ~= "remainder"
    if modifies(word) or is_variable or is_operator or word == "or" then return false end
  end
  if words:find " and a " then return false end
  local known = units.find(first)
  if not known then
    local is_word = #first > 2
      or SHORT_WORDS[first]
      or SYMBOLS[first]
      or first:find "%u."
      or words:find "^ %a%-%a"
    return tail:find "^ " ~= nil and is_word ~= nil
  end
  local per = tail:match "/(%a+)"
  local details = {
    tail:match "^ ?%a+%^(%d)" or "",
    per and (units.find(per) or { name = "" }).name or "",
    known.name == "degree" and tail:match "^ ?%a+ ([CF])" or "",
  }
  return true, { name = known.name, kind = known.kind, size = known.size, details = details }
end

---What a rate divides by, as in "per hour" or "/day".
---@param tail string what follows a number
---@return string? divisor
---@return boolean? is_all whether the tail has nothing else, as after the number of "$18 per hour"
function units.divisor(tail)
  local at, word = tail:match "() per (%a%a+)$"
  if not word then
    at, word = tail:match "() ?/ ?(%a%a+)$"
    word = word and units.find(word) and word -- 18/ab is a formula
  end
  if not word or word == "cent" or modifies(word) then return nil end
  return (units.find(word) or { name = word:lower() }).name, at == 1
end

---Whether two units can be the same: a part of either may be left out.
---@param a? qhost.answers.Unit
---@param b? qhost.answers.Unit
---@return boolean
function units.agree(a, b)
  if not (a and b) then return true end
  for i, detail in ipairs(a.details) do
    if detail ~= "" and b.details[i] ~= "" and detail ~= b.details[i] then return false end
  end
  return a.name == b.name
end

---A formula without the unit after it, as in `18\pi cm^2`.
---@param text string plain
---@return string formula, qhost.answers.Unit? unit
function units.split(text)
  for at, word in text:gmatch "() (%a%a+)" do
    ---@cast at -string, +integer
    if at > 1 and (units.find(word) or word:find "^units?$" or word == "square" or word == "cubic") then
      local is_unit, unit = units.read(text:sub(at))
      return is_unit and text:find "[%d\\]" and text:sub(1, at - 1) or text, unit
    end
  end
  return text
end

return units
