-- Whether two answers in plain text are the same: numbers, formulas, equations, and lists of them.
local money = require "qhost.answers.money"
local notation = require "qhost.answers.notation"
local quantity = require "qhost.answers.quantity"
local trim = require("qhost.text").trim
local units = require "qhost.answers.units"

local formulas = {}

local MAX_ITEMS = 64 -- of a list that is compared item by item
local SPARE_BYTES = 1000 -- by which an answer's spelling can be longer than another's
local RELATIONS =
  { "[,;<]", "[^=]>", "\\[lg]e%f[%A]", "\\ne%f[%A]", " or ", " and ", "^not ", "=.*[%d})] %a ?$" }

---What an equation comes to: `5` for `x = 2 + 3 = 5`. Several equations stay whole.
---@param text string
---@return string right
---@return string? left
function formulas.right_side(text)
  local left, right = text:match "^(.*)=(.*)$"
  if not left then return text end
  local outside = left:gsub("%f[%D],%d%d%d", ""):gsub("%([^()]*%)", ""):sub(-SPARE_BYTES)
  for _, relation in ipairs(RELATIONS) do
    if outside:find(relation) then return text end
  end
  return trim((right:gsub("^>", ""))), trim(left)
end

---Splits `x = 5`, `f(x) = 2x` or `x \in [1, 2]`, where the left side only names the answer.
---@param text string
---@return string value, string? name
local function named(text)
  local name, value = text:match "^([^=]+)=([^=]+)$"
  if not name then
    name, value = text:match "^(%a ?)\\in(%A.*)$"
  end
  local stem = name and name:sub(1, 40):gsub(" ", ""):gsub("%([%w,]*%)$", ""):gsub("_{?%w+}?$", "")
  if not (stem and (stem:find "^%a?%u?%u?$" or stem:find "^\\%a+$")) then return text end
  return trim(value), notation.canonical(name)
end

---The items of a list, split outside brackets.
---@param text string
---@return string[] items
---@return boolean has_or whether they are alternatives
local function split(text)
  local items, depth, from, has_or = {}, 0, 1, false
  text = text:gsub(",? %(or ([^()]*)%)", " or %1"):gsub(", or ", " or "):gsub(",? and ", ", ")
  for at, mark in text:gmatch "()([][(){}, ])" do
    ---@cast at -string, +integer
    depth = depth + (notation.DEPTHS[mark] or 0)
    local is_or = text:find("^ or ", at)
    local is_comma = mark == "," and not text:find("^%d,%d%d%d%f[%D]", math.max(at - 1, 1))
    if depth == 0 and (is_or or is_comma) then
      items[#items + 1], has_or = trim(text:sub(from, at - 1)), has_or or is_or ~= nil
      from = at + (is_or and 4 or 1)
    end
  end
  items[#items + 1] = trim(text:sub(from))
  return items, has_or
end

---@alias qhost.answers.BothPrices { given: qhost.answers.Prices, wanted: qhost.answers.Prices }

---@param given string
---@param wanted string
---@param prices qhost.answers.BothPrices
---@return boolean
local function same_item(given, wanted, prices)
  local a, b = quantity.read(given), quantity.read(wanted)
  if a and b then
    a.unit = a.unit or money.currency(prices.given, given)
    b.unit = b.unit or money.currency(prices.wanted, wanted)
    return quantity.equal(a, b)
  end
  local given_formula, given_unit = units.split(given)
  local wanted_formula, wanted_unit = units.split(wanted)
  return units.agree(given_unit, wanted_unit)
    and notation.canonical(given_formula) == notation.canonical(wanted_formula)
end

---A tuple or an interval has its brackets and its order. A set, with or without braces, has neither.
---@param text string
---@return string[] items, string brackets
local function as_list(text)
  local open, inner, close = text:match "^([[(])(.*)([])])$"
  local items = inner and not inner:find "^[^[(]*[])]" and split((inner:gsub(",", ", ")))
  if items then return items, open .. close end
  return (split(text:match "^\\?{(.-)\\?}$" or text)), ""
end

---@param given string
---@param wanted string
---@param prices qhost.answers.BothPrices
---@return boolean
local function same_list(given, wanted, prices)
  local items, brackets = as_list(given)
  local others, other_brackets = as_list(wanted)
  if #items < 2 or #items ~= #others or #items > MAX_ITEMS or brackets ~= other_brackets then return false end
  for _, item in ipairs(items) do
    local value, name = named(item)
    local match
    for place = 1, brackets == "" and #others or 1 do
      local other, other_name = named(others[place])
      local is_alike = name == other_name or not (name and other_name) and (name or other_name) == "x"
      match = match or is_alike and same_item(value, other, prices) and place
    end
    if not match then return false end
    table.remove(others, match)
  end
  return true
end

---The forms of one answer that `text` gives: `1/2 or 0.5`, `90 minutes (or 1.5 hours)`, `2\pi = 6.28`.
---@param text string
---@return string[]
local function forms_of(text)
  local right, left = formulas.right_side(text)
  local forms, has_or = split(right)
  if not has_or then
    local exact, rounded = formulas.right_side(left or right), quantity.read(right)
    local is_rounded = rounded and rounded.exponent and rounded.exponent < 0
    if is_rounded and not quantity.read(exact) then return { right, exact:find "\\" and exact or nil } end
    forms = { is_rounded and exact or right, right }
  end
  local first = quantity.read(forms[1])
  for i = 2, #forms do
    local other = quantity.read((forms[i]:gsub("^%a+ ", "")))
    if not (first and other and quantity.restates(first, other)) then return { right } end
  end
  return forms
end

---@param given string
---@param wanted string
---@param prices qhost.answers.BothPrices
---@return boolean
function formulas.same(given, wanted, prices)
  local right = formulas.right_side(given)
  if #right > 2 * #wanted + SPARE_BYTES then return false end
  if #given > 2 * #wanted + SPARE_BYTES then given = right end
  if notation.canonical(given) == notation.canonical(wanted) then
    return units.agree(money.currency(prices.given, right), money.currency(prices.wanted, right))
  end
  local value, name = named(wanted)
  local given_value, given_name = named(given)
  if name and given_name and name ~= given_name then return false end
  for _, form in ipairs(forms_of(given:find "=" and given or given_value)) do
    if same_item(form, value, prices) or same_list(form, value, prices) then return true end
  end
  return false
end

return formulas
