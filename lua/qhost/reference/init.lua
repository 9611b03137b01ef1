-- The public API as its annotations describe it: what `q` holds, and the types that those mention.
local annotations = require "qhost.reference.annotations"
local files = require "qhost.files"
local program = require "qhost.native.program"
local tables = require "qhost.tables"

local reference = {}

---A function, a method or a constant.
---@class qhost.Entry
---@field name string such as "q.load" or "policy:step"
---@field signature string
---@field text string
---@field slots qhost.Slot[] its parameters, then its results

---A module or a type.
---@class qhost.Topic
---@field name string
---@field text string
---@field type? string what it stands for or extends
---@field fields qhost.Slot[]
---@field entries qhost.Entry[]

local SOURCES = program.sources()

---@type table<string, qhost.Definition[]>
local library = {} -- by chunk name
for chunk, source in pairs(SOURCES) do
  library[chunk] = annotations.read(source)
end

---@param text string
---@return string
local function shorten(text) return (text:gsub("qhost%.([%l.]*%u)", "%1")) end

---@param name string
---@param definition qhost.Definition
---@return qhost.Entry
local function entry_of(name, definition)
  local slots, parameters, results = {}, {}, {}
  for i, slot in ipairs(definition.parameters) do
    slots[#slots + 1], parameters[i] = slot, slot.name .. ": " .. slot.type
  end
  for i, slot in ipairs(definition.results) do
    slots[#slots + 1], results[i] = slot, slot.type
  end
  local signature = #parameters > 0 and "(" .. table.concat(parameters, ", ") .. ")"
    or definition.code:match "function[^(]*(%b())"
    or "(...)"
  if #results > 0 then signature = signature .. ": " .. table.concat(results, ", ") end
  return { name = name, signature = shorten(name .. signature), text = definition.text, slots = slots }
end

---The entry for a function defined as `owner.name = factory(...)`, whose type is the factory's result.
---@param name string
---@param definition qhost.Definition
---@param neighbours qhost.Definition[]
---@return qhost.Entry
local function factory_entry_of(name, definition, neighbours)
  local factory, made = definition.code:match "=%s*([%w_]+)", definition.type
  for _, other in ipairs(neighbours) do
    if factory and other.results[1] and other.code:match "^local function ([%w_]+)" == factory then
      made = made or other.results[1].type
    end
  end
  local signature = made and made:match "^fun(%(.*)"
  if not signature then return entry_of(name, definition) end
  if name:find ":" then signature = signature:gsub("^%([^,)]*,? ?", "(") end
  local slots = { { name = "", type = signature, text = "" } }
  return { name = name, signature = shorten(name .. signature), text = definition.text, slots = slots }
end

---Describes a function from the library or from a user's file.
---@param value function
---@param name? string
---@return qhost.Entry?
function reference.describe(value, name)
  local place, key = debug.getinfo(value, "S"), name and name:match "[%w_]*$"
  local definitions, path = library[place.source], place.source:match "^@(.*)"
  if not definitions and path and files.exists(path) then definitions = annotations.read(files.read(path)) end
  for _, definition in ipairs(definitions or {}) do
    if definition.line == place.linedefined then
      return entry_of(name or definition.code:match "function%s+([%w_.:]+)" or "function", definition)
    elseif name and definition.code:match "^[%w_]+%.([%w_]+) = " == key then
      return factory_entry_of(name, definition, definitions)
    end
  end
  return nil
end

---@param definition qhost.Definition of a class or an alias
---@param neighbours qhost.Definition[]
---@return qhost.Topic
local function type_topic(definition, neighbours)
  local name, variable =
    shorten(definition.class or definition.alias or ""), definition.code:match "^local ([%w_]+)"
  local topic =
    { name = name, text = definition.text, type = definition.type, fields = definition.fields, entries = {} }
  local noun = name:match("[^.]*$"):gsub("(%l)(%u)", "%1_%2"):lower()
  for _, other in ipairs(neighbours) do
    local owner, method = other.code:match "^function ([%w_]+):(%a[%w_]*)"
    local made_owner, made = other.code:match "^([%w_]+)%.(%a[%w_]*) = "
    if variable and not other.is_private then
      if owner == variable then table.insert(topic.entries, entry_of(noun .. ":" .. method, other)) end
      if made_owner == variable then
        table.insert(topic.entries, factory_entry_of(noun .. ":" .. made, other, neighbours))
      end
    end
  end
  return topic
end

---Every class and alias, public or not, by its name without "qhost.".
---@type table<string, qhost.Topic>
reference.types = {}

---@type table<string, qhost.Topic[]>
local classes_in = {} -- by chunk name

for chunk, definitions in pairs(library) do
  classes_in[chunk] = {}
  for _, definition in ipairs(definitions) do
    if definition.class or definition.alias then
      local topic = type_topic(definition, definitions)
      reference.types[topic.name] = topic
      if #topic.entries > 0 then table.insert(classes_in[chunk], topic) end
    end
  end
end

---The class with the most methods that `object` has, among those in the files that its metatable comes from.
---@param object any
---@return qhost.Topic?
function reference.class_of(object)
  local metatable, best, most = debug.getmetatable(object) or {}, nil, -1
  local methods = type(metatable.__index) == "table" and metatable.__index or metatable
  for _, value in pairs(methods) do
    for _, class in ipairs(type(value) == "function" and classes_in[debug.getinfo(value, "S").source] or {}) do
      local count = 0
      for _, entry in ipairs(class.entries) do
        count = count + (rawget(methods, entry.name:match "[%w_]*$") and 1 or 0)
      end
      if count > most then
        best, most = class, count
      end
    end
  end
  return best
end

---The sentence at the top of the file that `module` comes from.
---@param module table
---@return string
local function summary_of(module)
  for name, loaded in pairs(package.loaded) do
    local stem = "@lua/" .. name:gsub("%.", "/")
    local source = loaded == module and (SOURCES[stem .. ".lua"] or SOURCES[stem .. "/init.lua"])
    local summary = source and source:match "^%-%- (.-)\n[^-]"
    if summary then return (summary:gsub("\n%-%-", "")) end
  end
  return ""
end

---`q`, the modules in it, and the parts of a family file.
---@type qhost.Topic[]
reference.modules = {}

---The same, and their functions, by their values.
---@type table<any, qhost.Topic|qhost.Entry>
reference.by_value = {}

---@param name string
---@param module table
local function add_module(name, module)
  local topic = { name = name, text = summary_of(module), fields = {}, entries = {} }
  reference.modules[#reference.modules + 1], reference.by_value[module] = topic, topic
  for _, key in ipairs(tables.sorted_keys(module)) do
    local value, path = module[key], name .. "." .. key
    local holds_functions = type(value) == "table" and type(select(2, next(value))) == "function"
    if type(value) == "function" then
      local entry = reference.describe(value, path)
        or { name = path, signature = path .. "(...)", text = "", slots = {} }
      topic.entries[#topic.entries + 1], reference.by_value[value] = entry, entry
    elseif type(value) == "table" and (holds_functions or name == "q") then
      add_module(path, value)
    else
      table.insert(topic.fields, { name = key, type = type(value), text = "" })
    end
  end
end
add_module("q", require "qhost")
add_module("family", require "qhost.family")

---The types that some slots mention, in order.
---@param slots qhost.Slot[]
---@return qhost.Topic[]
function reference.mentioned(slots)
  local found, seen = {}, {}
  for _, slot in ipairs(slots) do
    for name in slot.type:gmatch "qhost%.([%l.]*%u[%w_]*)" do
      found[#found + 1], seen[name] = not seen[name] and reference.types[name] or nil, true
    end
  end
  return found
end

---The types that can be reached from `q`, by their names.
---@return table<string, qhost.Topic>
function reference.public_types()
  local reached = {}
  ---@param topic qhost.Topic
  local function visit(topic)
    local lists = { topic.fields, { { type = topic.type or "" } } }
    for _, entry in ipairs(topic.entries) do
      lists[#lists + 1] = entry.slots
    end
    for _, slots in ipairs(lists) do
      for _, other in ipairs(reference.mentioned(slots)) do
        if not reached[other.name] then
          reached[other.name] = other
          visit(other)
        end
      end
    end
  end
  for _, module in ipairs(reference.modules) do
    visit(module)
  end
  return reached
end

reference.shorten = shorten

return reference
