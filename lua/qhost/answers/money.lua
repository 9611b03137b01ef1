-- Currency signs, which plain text drops. Each is the unit of the number beside it.
local units = require "qhost.answers.units"

local money = {}

---Patterns of signs, with their units.
local SIGNS = {
  dollar = { "\\%$", "\\textdollar", "US%$", "USD", "＄" },
  euro = { "€", "\\euro" },
  pound = { "£", "\\pounds" },
  yen = { "¥", "￥" },
  rupee = { "₹", "%f[%a]Rs%.?" },
}

---@param text string
---@return string
local function undecorated(text) return (text:gsub("\\%a+ ?{", ""):gsub("\\[,;! ]", ""):gsub("[{}*~]", "")) end

---What a number is looked up by: its digits, however it is written.
---@param text string
---@return string
local function key(text) return ((undecorated(text):match "%d[%d,.]*" or ""):gsub("%D", "")) end

---The numbers of a text that have a currency sign.
---@alias qhost.answers.Prices table<string, qhost.answers.Unit>

---A bare `$` opens mathematics instead if the next one closes it: with no space before it, and no digit after.
---@param text string as it is written
---@return qhost.answers.Prices
function money.prices(text)
  for name, signs in pairs(SIGNS) do
    for _, sign in ipairs(signs) do
      text = text:gsub(sign, "\1" .. name .. "\2")
    end
  end
  text = undecorated(text)
  local prices = {}
  local function add(name, number) prices[key(number)] = select(2, units.read(" " .. name)) end
  for number, name, digit in text:gmatch "%f[%d,.]([%d,.]*%d) ?\1(%a+)\2 ?(%d?)" do
    if digit == "" then add(name, number) end
  end
  for name, number in text:gmatch "\1(%a+)\2 ?%-?%.?(%d[%d,.]*)" do
    add(name, number)
  end
  for number, after in text:gmatch "%f[$]%$%-?%.?(%d[%d,.]*)()" do
    ---@cast after -string, +integer
    local closing = text:find("[$\n]", after)
    if not (closing and text:find("^%S%$", closing - 1) and not text:find("^%d", closing + 1)) then
      add("dollar", number)
    end
  end
  return prices
end

---@param prices qhost.answers.Prices
---@param number string plain
---@return qhost.answers.Unit?
function money.currency(prices, number) return prices[key(number)] end

return money
