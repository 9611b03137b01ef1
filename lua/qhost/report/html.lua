-- HTML in which only code can make markup. Whatever else is put in an element, from a file or a model, is text.
local inspect = require "qhost.inspect"
local json = require "qhost.json"
local repair_utf8 = require("qhost.native.tokenizer").repair

local html = {}

---@class qhost.Markup
---@field source string
local Markup = {}

local ENTITIES = { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;", ['"'] = "&quot;", ["'"] = "&#39;" }
local VOID = { meta = true, img = true, input = true }

---@param source string that qhost wrote itself
---@return qhost.Markup
function html.trusted(source) return setmetatable({ source = source }, Markup) end

---@param value any nil and false are nothing
---@return string
local function source_of(value)
  if getmetatable(value) == Markup then return value.source end
  if not value then return "" end
  local text = type(value) == "string" and repair_utf8(value):gsub("\r\n", "\n") or json.encode(value)
  return (inspect.plain(text):gsub("[&<>\"']", ENTITIES))
end

---@param children any[] which may have holes
---@return qhost.Markup
function html.join(children)
  local sources = {}
  for i = 1, table.maxn(children) do
    sources[i] = source_of(children[i])
  end
  return html.trusted(table.concat(sources))
end

---@generic T
---@param items T[]
---@param render fun(item: T, index: integer): any
---@return qhost.Markup
function html.each(items, render)
  local children = {}
  for i, item in ipairs(items) do
    children[i] = render(item, i)
  end
  return html.join(children)
end

---@param name string
---@param content table attributes by name, and children in order
---@return qhost.Markup
local function element(name, content)
  local attributes = {}
  for key, value in pairs(content) do
    if type(key) == "string" and value then
      attributes[#attributes + 1] = (' %s="%s"'):format(key, value == true and "" or source_of(value))
    end
  end
  table.sort(attributes)
  local opening = ("<%s%s>"):format(name, table.concat(attributes))
  if VOID[name] then return html.trusted(opening) end
  if name == "pre" then opening = opening .. "\n" end -- a browser drops the first line break
  return html.trusted(("%s%s</%s>"):format(opening, html.join(content).source, name))
end

---As in `tags.p { class = "note", "some ", tags.b { "text" } }`.
---@type table<string, fun(content: table): qhost.Markup>
html.tags = setmetatable({}, {
  __index = function(_, name)
    return function(content) return element(name, content) end
  end,
})

local DIGITS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"

---@param bytes string
---@return string
function html.base64(bytes)
  local out = {}
  for at = 1, #bytes, 3 do
    local a, b, c = bytes:byte(at, at + 2)
    local group = a * 65536 + (b or 0) * 256 + (c or 0)
    out[#out + 1] = string.char(
      DIGITS:byte(math.floor(group / 262144) + 1),
      DIGITS:byte(math.floor(group / 4096) % 64 + 1),
      b and DIGITS:byte(math.floor(group / 64) % 64 + 1) or 61,
      c and DIGITS:byte(group % 64 + 1) or 61
    )
  end
  return table.concat(out)
end

return html
