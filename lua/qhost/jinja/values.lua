-- Python's values, as a template sees them. Strings, booleans and numbers are Lua's own; the rest are tables
-- with a `kind`. None of them leads to anything of the host's.
local fail = require "qhost.fail"
local json = require "qhost.json"
local limits = require "qhost.jinja.limits"
local native = require "qhost.native.tokenizer"
local strings = require "qhost.jinja.strings"

local values = {
  none = { kind = "none" },
  undefined = { kind = "undefined" },
}

---@class qhost.jinja.Dict
---@field kind "dict"|"namespace"
---@field keys any[] in the order of insertion
---@field map table<any, any>

---@class qhost.jinja.Arguments: any[] the positional ones
---@field named qhost.jinja.Dict

local KINDS_OF_TYPES = { string = "string", boolean = "boolean" }
local SEQUENCES = { list = true, tuple = true }

---@param value any
---@return string
function values.kind(value)
  local lua_type = type(value)
  if lua_type == "number" then return value % 1 == 0 and "integer" or "float" end
  return KINDS_OF_TYPES[lua_type] or value.kind
end

---A float that is whole is boxed, so that it prints as 2.0.
---@param number number
---@return any
function values.float(number) return number % 1 == 0 and { kind = "float", number = number } or number end

---The Lua number of an integer, a float or a boolean.
---@param value any
---@return number?
function values.number(value)
  local lua_type = type(value)
  if lua_type == "boolean" then return value and 1 or 0 end
  return lua_type == "number" and value or lua_type == "table" and value.number or nil
end

---Turns a Lua array into a list, in place.
---@param items table
---@param kind? "list"|"tuple"
---@return table
function values.list(items, kind)
  items.kind = kind or "list"
  return items
end

---@param value any
---@return boolean
function values.is_list(value) return type(value) == "table" and SEQUENCES[value.kind] == true end

---@return qhost.jinja.Dict
function values.dict() return { kind = "dict", keys = {}, map = {} } end

---@param dict qhost.jinja.Dict
---@param key any
---@param value any
function values.put(dict, key, value)
  if type(key) == "table" and key ~= values.none then fail("a %s can't be a key", key.kind) end
  if key ~= key then fail("nan can't be a key") end
  if dict.map[key] == nil then dict.keys[#dict.keys + 1] = key end
  dict.map[key] = value
end

---The (key, value) tuples of a dict.
---@param dict qhost.jinja.Dict
---@return table
function values.pairs(dict)
  limits.spend(4 * #dict.keys)
  local entries = values.list {}
  for i, key in ipairs(dict.keys) do
    entries[i] = values.list({ key, dict.map[key] }, "tuple")
  end
  return entries
end

---@param value any
---@return boolean
function values.is_true(value)
  if type(value) ~= "table" then return value ~= false and value ~= "" and value ~= 0 end
  if SEQUENCES[value.kind] then return #value > 0 end
  if value.kind == "dict" then return #value.keys > 0 end
  return value ~= values.none and value ~= values.undefined and value.number ~= 0
end

---What a loop over the value visits. The caller must not change it.
---@param value any
---@return any[]
function values.items(value)
  local kind = values.kind(value)
  if kind == "string" then return strings.characters(value) end
  local items = SEQUENCES[kind] and value or kind == "dict" and value.keys or kind == "undefined" and {}
  if not items then fail("can't loop over a value of type %s", kind) end
  limits.spend(#items)
  return items --[[@as any[] ]]
end

---Returns an argument that must not be missing.
---@param value any
---@return any
function values.given(value)
  if value == nil then fail("an argument is missing") end
  return value
end

---Whether an argument that may be missing is true.
---@param value any
---@return boolean
function values.is_set(value) return value ~= nil and values.is_true(value) end

---Like values.expect, but an argument that is missing or none gives nil.
---@param value any
---@param kind "string"|"integer"
---@return any
function values.optional(value, kind)
  if value == nil or value == values.none then return nil end
  return values.expect(value, kind)
end

---Returns an argument that must be of this kind.
---@param value any
---@param kind string
---@return any
function values.expect(value, kind)
  if kind == "integer" and type(value) == "boolean" then return values.number(value) end
  local got = values.kind(values.given(value))
  if got ~= kind then fail("expected a value of type %s, got %s", kind, got) end
  return value
end

---@type fun(a: any, b: any): boolean
values.equal = limits.nested(function(a, b)
  if a == b then return true end
  if values.number(a) then return values.number(a) == values.number(b) end
  if type(a) ~= "table" or type(b) ~= "table" or a.kind ~= b.kind then return false end
  if a.kind == "dict" then
    for _, key in ipairs(a.keys) do
      if b.map[key] == nil or not values.equal(a.map[key], b.map[key]) then return false end
    end
    return #a.keys == #b.keys
  end
  if not SEQUENCES[a.kind] or #a ~= #b then return false end
  for i = 1, #a do
    if not values.equal(a[i], b[i]) then return false end
  end
  return true
end)

---@type fun(a: any, b: any): boolean
values.less = limits.nested(function(a, b)
  if values.number(a) and values.number(b) then return values.number(a) < values.number(b) end
  if type(a) == "string" and type(b) == "string" then
    limits.spend_text(math.min(#a, #b))
    return a < b
  end
  if not (values.is_list(a) and values.is_list(b)) then
    fail("can't order a value of type %s and one of type %s", values.kind(a), values.kind(b))
  end
  for i = 1, math.min(#a, #b) do
    if not values.equal(a[i], b[i]) then return values.less(a[i], b[i]) end
  end
  return #a < #b
end)

---Lines up a call's arguments with the names of the parameters. A missing one is nil.
---@param arguments qhost.jinja.Arguments
---@param parameters string[]
---@return any[]
function values.bind(arguments, parameters)
  if #arguments > #parameters then fail("expected at most %d arguments, got %d", #parameters, #arguments) end
  limits.spend(#parameters)
  local bound, used = {}, {}
  for i, name in ipairs(parameters) do
    bound[i] = arguments[i]
    if bound[i] == nil then
      bound[i], used[name] = arguments.named.map[name], true
    end
  end
  for _, name in ipairs(arguments.named.keys) do
    if not used[name] then fail("the argument '%s' is not supported", name) end
  end
  return bound
end

---@alias qhost.jinja.Builtin fun(subject: any, arguments: qhost.jinja.Arguments): any a filter, test or method

---Makes a builtin from a Lua function that takes the subject, then these parameters.
---@param parameters string[]
---@param body function
---@return qhost.jinja.Builtin
function values.builtin(parameters, body)
  return function(subject, arguments)
    return body(subject, unpack(values.bind(arguments, parameters), 1, #parameters))
  end
end

---@param builtin qhost.jinja.Builtin
---@param subject? any
---@return table
function values.callable(builtin, subject) return { kind = "function", builtin = builtin, subject = subject } end

-- Lua writes an empty list and an empty dict alike. Under these keys of tools and calls, it is a dict.
local DICT_FIELDS = { arguments = true, parameters = true, properties = true }

---The number at `data[key]` as Python reads its JSON, where Lua's value differs: 2.0, or a very large integer.
---@param data table
---@param key string|integer
---@return any
local function import_literal(data, key)
  local digits = json.large_integer(data, key)
  if digits then return { kind = "integer", number = tonumber(digits), digits = digits } end
  return json.literal(data, key) and values.float(data[key])
end

---A copy of plain Lua data, with its strings made valid UTF-8.
---@param data any
---@param path string names the data in errors
---@param depth? integer
---@return any
function values.import(data, path, depth)
  local lua_type = type(data)
  if data == json.null then return values.none end
  if lua_type == "string" then return native.repair(data) end
  if lua_type == "number" or lua_type == "boolean" then return data end
  if lua_type ~= "table" then fail("%s is a %s, which a template can't read", path, lua_type) end
  if #path > 200 then path = path:sub(1, 90) .. "..." .. path:sub(-90) end -- it is copied for each item
  depth = (depth or 0) + 1
  if depth > limits.DEPTH then fail("%s is nested more than %d deep", path:match("^[%w_]*"), limits.DEPTH) end
  if not json.is_object(data) and (#data > 0 or not DICT_FIELDS[path:match("%.(%a+)$")]) then
    local list = values.list {}
    for i, item in ipairs(data) do
      list[i] = import_literal(data, i) or values.import(item, ("%s[%d]"):format(path, i), depth)
    end
    return list
  end
  local ok, keys = pcall(json.keys, data)
  if not ok then fail("%s: %s", path, keys) end
  local dict = values.dict()
  for _, key in ipairs(keys) do
    local value = import_literal(data, key) or values.import(data[key], path .. "." .. key, depth)
    values.put(dict, native.repair(key), value)
  end
  return dict
end

return values
