-- What a dot or a bracket reaches: items, slices, and the methods of Python's strings, dicts and lists.
local fail = require "qhost.fail"
local format = require "qhost.jinja.format"
local limits = require "qhost.jinja.limits"
local native = require "qhost.native.tokenizer"
local strings = require "qhost.jinja.strings"
local values = require "qhost.jinja.values"

local builtin, expect, optional = values.builtin, values.expect, values.optional

local members = {}

---@type table<string, table<string, qhost.jinja.Builtin>>
local methods = { string = {}, dict = {}, list = {}, loop = {} }

for name, sides in pairs { strip = "both", lstrip = "left", rstrip = "right" } do
  methods.string[name] = builtin(
    { "chars" },
    function(text, characters) return strings.strip(text, sides, optional(characters, "string")) end
  )
end

for name, side in pairs { startswith = "start", endswith = "end" } do
  methods.string[name] = builtin({ "affix" }, function(text, affixes)
    for _, affix in ipairs(values.is_list(affixes) and values.items(affixes) or { affixes }) do
      limits.spend_text(#expect(affix, "string"))
      local start = side == "start" and 1 or math.max(#text - #affix + 1, 1)
      if text:sub(start, start + #affix - 1) == affix then return true end
    end
    return false
  end)
end

for _, name in ipairs { "upper", "lower", "capitalize" } do
  methods.string[name] = builtin({}, strings[name])
end

methods.string.title = builtin({}, function(text)
  return strings.title(
    text,
    function(character) return strings.upper(character) ~= strings.lower(character) end
  )
end)
methods.string.splitlines = builtin({}, function(text) return values.list(strings.lines(text)) end)
methods.string.isdigit = builtin({}, function(text) return text ~= "" and not text:find("%D") end)

methods.string.split = builtin(
  { "sep", "maxsplit" },
  function(text, separator, most)
    return values.list(strings.split(text, optional(separator, "string"), optional(most, "integer")))
  end
)

methods.string.rsplit = builtin({ "sep", "maxsplit" }, function(text, separator, most)
  local parts =
    strings.split(text:reverse(), expect(separator, "string"):reverse(), optional(most, "integer"))
  local restored = values.list {}
  for i, part in ipairs(parts) do
    restored[#parts + 1 - i] = part:reverse()
  end
  return restored
end)

methods.string.replace = builtin(
  { "old", "new", "count" },
  function(text, old, new, most)
    return strings.replace(text, expect(old, "string"), expect(new, "string"), optional(most, "integer"))
  end
)

methods.string.count = builtin(
  { "sub" },
  function(text, part) return #strings.split(text, expect(part, "string")) - 1 end
)

methods.string.find = builtin({ "sub" }, function(text, part)
  local found = native.search(text, expect(part, "string"), 1)
  return found and strings.length(text:sub(1, found - 1)) or -1
end)

methods.string.join = builtin({ "iterable" }, function(separator, items)
  local parts = {}
  for i, item in ipairs(values.items(values.given(items))) do
    parts[i] = expect(item, "string")
  end
  return strings.join(parts, separator)
end)

methods.string.format = function(text, arguments)
  local parts = strings.split(text, "{}")
  for i, part in ipairs(parts) do
    if part:find("[{}]") then fail("format fields other than {} are not supported") end
    if i < #parts then
      if arguments[i] == nil then fail("format has more fields than arguments") end
      parts[i] = strings.join { part, format.text(arguments[i]) }
    end
  end
  return strings.join(parts)
end

methods.dict.items = builtin({}, values.pairs)

for name, position in pairs { keys = 1, values = 2 } do
  methods.dict[name] = builtin({}, function(dict)
    local column = values.pairs(dict)
    for i, entry in ipairs(column) do
      column[i] = entry[position]
    end
    return column
  end)
end

methods.dict.get = builtin({ "key", "default" }, function(dict, key, default)
  if dict.map[key] ~= nil then return dict.map[key] end
  return default == nil and values.none or default
end)

methods.list.index = builtin({ "value" }, function(list, wanted)
  for i, item in ipairs(list) do
    if values.equal(item, values.given(wanted)) then return i - 1 end
  end
  return fail("the value is not in the list")
end)

methods.loop.cycle = function(loop, arguments)
  if #arguments == 0 then fail("cycle needs an argument") end
  return arguments[(loop.index - 1) % #arguments + 1]
end

---@type table<string, fun(index: integer, items: any[]): any>
local LOOP_FIELDS = {
  index = function(index) return index end,
  index0 = function(index) return index - 1 end,
  revindex = function(index, items) return #items - index + 1 end,
  revindex0 = function(index, items) return #items - index end,
  first = function(index) return index == 1 end,
  last = function(index, items) return index == #items end,
  length = function(_, items) return #items end,
  previtem = function(index, items) return items[index - 1] end,
  nextitem = function(index, items) return items[index + 1] end,
  depth = function() return 1 end,
  depth0 = function() return 0 end,
}

---@param object any
---@param name any
---@return table?
local function find_method(object, name)
  local of_kind = methods[values.kind(object)]
  return of_kind and of_kind[name] and values.callable(of_kind[name], object)
end

---@param object any
---@param key any
---@return any? nil if there is none
local function find_item(object, key)
  local kind = values.kind(object)
  if kind == "dict" or kind == "namespace" then return object.map[key] end
  if kind == "loop" and LOOP_FIELDS[key] then return LOOP_FIELDS[key](object.index, object.items) end
  if values.kind(key) ~= "integer" or not (kind == "string" or values.is_list(object)) then return nil end
  local items = kind == "string" and strings.characters(object) or object
  return items[key < 0 and #items + key + 1 or key + 1]
end

---`object[key]`: an item, or failing that a method.
---@param object any
---@param key any
---@return any
function members.item(object, key)
  local item = find_item(object, key)
  if item ~= nil then return item end
  return find_method(object, key) or values.undefined
end

---`object.name`: a method, or failing that an item.
---@param object any
---@param name string
---@return any
function members.attribute(object, name) return find_method(object, name) or members.item(object, name) end

---`object[start:stop:step]`
---@param object any
---@param start any
---@param stop any
---@param step any
---@return any
function members.slice(object, start, stop, step)
  local is_text = type(object) == "string"
  if not (is_text or values.is_list(object)) then
    fail("can't slice a value of type %s", values.kind(object))
  end
  local items = values.items(object)
  step = optional(step, "integer") or 1
  if step == 0 then fail("a slice's step is zero") end
  local low, high = step > 0 and 0 or -1, step > 0 and #items or #items - 1
  local function clamp(bound, default)
    bound = optional(bound, "integer")
    return bound and math.max(low, math.min(high, bound < 0 and bound + #items or bound)) or default
  end
  start, stop = clamp(start, step > 0 and low or high), clamp(stop, step > 0 and high or low)
  local taken = {}
  for i = 1, math.ceil((stop - start) / step) do
    taken[i] = items[start + (i - 1) * step + 1]
  end
  return is_text and table.concat(taken) or values.list(taken, object.kind)
end

return members
