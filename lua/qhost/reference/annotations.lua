-- Reads the LuaCATS annotations in a file of Lua. It runs in the binary, since help(x) reads the user's files too.
local annotations = {}

---A parameter, a result or a field.
---@class qhost.Slot
---@field name string with its "?", and empty for a result
---@field type string
---@field text string

---A definition, and the comment above it.
---@class qhost.Definition
---@field code string its first line
---@field line integer
---@field text string
---@field parameters qhost.Slot[]
---@field results qhost.Slot[]
---@field fields qhost.Slot[] the public ones
---@field class? string
---@field alias? string
---@field type? string what an alias stands for, a class extends or a variable holds
---@field is_private? boolean

local DEPTHS = { ["("] = 1, ["{"] = 1, ["["] = 1, ["<"] = 1, [")"] = -1, ["}"] = -1, ["]"] = -1, [">"] = -1 }

---A type ends at the first space outside brackets that follows no ":", "," or "|".
---@param name string
---@param rest string a type, and then words about it
---@return qhost.Slot
local function read_slot(name, rest)
  local depth, length = 0, #rest
  for i = 1, #rest do
    local character = rest:sub(i, i)
    depth = depth + (DEPTHS[character] or 0)
    if character == " " and depth == 0 and not rest:find("^[:,|]", i - 1) then
      length = i - 1
      break
    end
  end
  return { name = name, type = rest:sub(1, length), text = rest:sub(length + 1):match "^[%s#]*(.*)" }
end

---@type table<string, fun(definition: qhost.Definition, rest: string)>
local TAGS = {}

function TAGS.param(definition, rest)
  table.insert(definition.parameters, read_slot(rest:match "^(%S*)%s*(.*)"))
end

TAGS["return"] = function(definition, rest)
  local slot = read_slot("", rest)
  local name, others = slot.text:match "^([%w_]+), (.*)"
  slot.text = name or slot.text
  table.insert(definition.results, slot)
  if others then TAGS["return"](definition, others) end
end

function TAGS.field(definition, rest)
  if definition.is_private or rest:find "^_" or rest:find "^package " or rest:find "^private " then return end
  table.insert(definition.fields, read_slot(rest:match "^(%S*)%s*(.*)"))
end

function TAGS.class(definition, rest)
  definition.class, definition.type = rest:match "^[%w_.]+", rest:match ":%s*([%w_.]+)"
end

function TAGS.alias(definition, rest)
  local slot = read_slot(rest:match "^(%S*)%s*(.*)")
  definition.alias, definition.type, definition.text = slot.name, slot.type, definition.text .. slot.text
end

function TAGS.type(definition, rest) definition.type = read_slot("", rest).type end

function TAGS.package(definition) definition.is_private = true end

TAGS.private = TAGS.package

-- For what the library's other files use, which `package` would forbid them. In a class, it hides the fields below it.
TAGS.internal = TAGS.package

---@param source string
---@return qhost.Definition[] definitions each line that follows a "---" comment, or starts at the margin
function annotations.read(source)
  local definitions, number = {}, 0
  local function blank() return { text = "", parameters = {}, results = {}, fields = {} } end
  local definition, is_commented = blank(), false
  for line in (source .. "\n"):gmatch "(.-)\r?\n" do
    number = number + 1
    local comment = line:match "^%s*%-%-%-%s*(.*)"
    if comment then
      local tag, rest = comment:match "^@(%a+)%s*(.*)"
      if TAGS[tag] then TAGS[tag](definition, rest) end
      if not tag then definition.text = (definition.text .. " " .. comment):match "^%s*(.*)" end
      is_commented = true
    elseif is_commented or line:find "^%a" then
      definition.code, definition.line = line, number
      definitions[#definitions + 1], definition, is_commented = definition, blank(), false
    end
  end
  return definitions
end

return annotations
