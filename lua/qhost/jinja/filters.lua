-- Jinja's filters, as in `x | trim`, by name. tojson is transformers' own.
local fail = require "qhost.fail"
local format = require "qhost.jinja.format"
local limits = require "qhost.jinja.limits"
local members = require "qhost.jinja.members"
local operators = require "qhost.jinja.operators"
local strings = require "qhost.jinja.strings"
local tests = require "qhost.jinja.tests"
local values = require "qhost.jinja.values"

local builtin, given, is_set, text_of = values.builtin, values.given, values.is_set, format.text

---@type table<string, qhost.jinja.Builtin>
local filters = {}

-- Text

for _, name in ipairs { "upper", "lower", "capitalize" } do
  filters[name] = builtin({}, function(value) return strings[name](text_of(value)) end)
end

filters.string = builtin({}, text_of)
filters.safe = filters.string
filters.title = builtin({}, function(value)
  return strings.title(
    text_of(value),
    function(character) return not (strings.SPACES[character] or character:find("[-({[<]")) end
  )
end)

filters.trim = builtin(
  { "chars" },
  function(value, characters)
    return strings.strip(text_of(value), "both", values.optional(characters, "string"))
  end
)

filters.replace = builtin(
  { "old", "new", "count" },
  function(value, old, new, most)
    return strings.replace(
      text_of(value),
      text_of(given(old)),
      text_of(given(new)),
      values.optional(most, "integer")
    )
  end
)

---@param width any a string, or a number of spaces
---@return string
local function indentation(width)
  return type(width) == "string" and width or strings.times(" ", values.expect(width, "integer"))
end

filters.indent = builtin({ "width", "first", "blank" }, function(value, width, first, blank)
  local lines, margin = strings.lines(values.expect(value, "string") .. "\n"), indentation(width or 4)
  for i, line in ipairs(lines) do
    if i == 1 and is_set(first) or i > 1 and (line ~= "" or is_set(blank)) then
      lines[i] = strings.join { margin, line }
    end
  end
  return strings.join(lines, "\n")
end)

filters.tojson = builtin(
  { "ensure_ascii", "indent", "separators", "sort_keys" },
  function(value, ascii, indent, separators, sort_keys)
    separators = is_set(separators) and values.items(separators) or {}
    return format.json(value, {
      ascii = is_set(ascii),
      indent = indent and indent ~= values.none and indentation(indent) or nil,
      comma = values.optional(separators[1], "string"),
      colon = values.optional(separators[2], "string"),
      sort_keys = is_set(sort_keys),
    })
  end
)

-- Numbers

---@param value any
---@return number?
local function to_number(value)
  if type(value) ~= "string" then return values.number(value) end
  return not value:find("[^%s%d.eE+-]") and tonumber(value) or nil
end

filters.int = builtin({ "default" }, function(value, default)
  local number = to_number(value)
  return number and (math.modf(number)) or default or 0
end)

filters.float = builtin({ "default" }, function(value, default)
  local number = to_number(value)
  return number and values.float(number) or default or values.float(0)
end)

filters.abs = builtin(
  {},
  function(value) return values.less(value, 0) and operators["-"](0, value) or value end
)

-- Any value

filters.default = builtin({ "default_value", "boolean" }, function(value, default, when_false)
  if value ~= values.undefined and (values.is_true(value) or not is_set(when_false)) then return value end
  return default == nil and "" or default
end)
filters.d = filters.default

-- Collections

---The member at a path such as "function.name", or the item itself without a path.
---@param item any
---@param path any
---@return any
local function follow(item, path)
  if path == nil or path == values.none then return item end
  for _, key in ipairs(strings.split(text_of(path), ".")) do
    item = members.item(item, key:find("^%d+$") and tonumber(key) or key)
  end
  return item
end

---A new list of `convert(item)` for each item, without those for which it returns nil.
---@param collection any
---@param convert fun(item: any): any
---@return table
local function collect(collection, convert)
  local list = values.list {}
  for _, item in ipairs(values.items(collection)) do
    limits.spend(type(item) == "string" and #item / 4 or 1)
    list[#list + 1] = convert(item)
  end
  return list
end

---What an item is compared by.
---@param item any
---@param path any
---@param case_sensitive any
---@return any
local function sort_key(item, path, case_sensitive)
  local key = follow(item, path)
  return type(key) == "string" and not is_set(case_sensitive) and strings.lower(key) or key
end

---A stable sort.
---@param collection any
---@param reverse any
---@param case_sensitive any
---@param path any
---@return table
local function sorted(collection, reverse, case_sensitive, path)
  local count = 0
  local entries = collect(collection, function(item)
    count = count + 1
    return { item = item, key = sort_key(item, path, case_sensitive), position = count }
  end)
  local before = operators[is_set(reverse) and ">" or "<"]
  table.sort(entries, function(a, b)
    if values.equal(a.key, b.key) then return a.position < b.position end
    return before(a.key, b.key) or not before(b.key, a.key) and fail("can't sort nan")
  end)
  return collect(entries, function(entry) return entry.item end)
end

---The arguments from the `first` on, to pass to another filter or test.
---@param arguments qhost.jinja.Arguments
---@param first integer
---@return qhost.jinja.Arguments
local function rest(arguments, first) return { named = arguments.named, unpack(arguments, first) } end

filters.length = builtin({}, function(value)
  if type(value) == "string" then return strings.length(value) end
  return values.is_list(value) and #value or #values.items(value)
end)
filters.count = filters.length

filters.list = builtin({}, function(value) return collect(value, follow) end)
filters.first = builtin({}, function(value) return members.item(collect(value, follow), 0) end)
filters.last = builtin({}, function(value) return members.item(collect(value, follow), -1) end)
filters.sort = builtin({ "reverse", "case_sensitive", "attribute" }, sorted)

filters.reverse = builtin(
  {},
  function(value)
    return members.slice(type(value) == "string" and value or collect(value, follow), nil, nil, -1)
  end
)

filters.items = builtin(
  {},
  function(value)
    return value == values.undefined and values.list {} or values.pairs(values.expect(value, "dict"))
  end
)

filters.dictsort = builtin(
  { "case_sensitive", "by", "reverse" },
  function(value, case_sensitive, by, reverse)
    return sorted(
      values.pairs(values.expect(value, "dict")),
      reverse,
      case_sensitive,
      by == "value" and 1 or 0
    )
  end
)

for name, reverse in pairs { min = false, max = true } do
  filters[name] = builtin(
    { "case_sensitive", "attribute" },
    function(value, case_sensitive, path) return members.item(sorted(value, reverse, case_sensitive, path), 0) end
  )
end

filters.sum = builtin({ "attribute", "start" }, function(value, path, total)
  for _, item in ipairs(values.items(value)) do
    total = operators["+"](total or 0, follow(item, path))
  end
  return total or 0
end)

filters.join = builtin({ "d", "attribute" }, function(value, separator, path)
  local parts = collect(value, function(item) return text_of(follow(item, path)) end)
  return strings.join(parts, separator == nil and "" or text_of(separator))
end)

filters.unique = builtin({ "case_sensitive", "attribute" }, function(value, case_sensitive, path)
  local seen = values.list {}
  return collect(value, function(item)
    local key = sort_key(item, path, case_sensitive)
    if operators["in"](key, seen) then return nil end
    seen[#seen + 1] = key
    return item
  end)
end)

filters.map = limits.nested(function(value, arguments)
  if #arguments > 0 then
    local filter = filters[arguments[1]] or fail("the filter '%s' is not supported", text_of(arguments[1]))
    return collect(value, function(item) return filter(item, rest(arguments, 2)) end)
  end
  local path, default = unpack(values.bind(arguments, { "attribute", "default" }), 1, 2)
  return collect(value, function(item)
    local member = follow(item, given(path))
    if member == values.undefined and default ~= nil then return default end
    return member
  end)
end)

---@param wanted boolean the result of the test that keeps an item
---@param has_path boolean whether the first argument names the member to test
---@return qhost.jinja.Builtin
local function selection(wanted, has_path)
  return function(value, arguments)
    local path, position = has_path and given(arguments[1]) or nil, has_path and 2 or 1
    local name, test_arguments = arguments[position], rest(arguments, position + 1)
    local test = name and (tests[name] or fail("the test '%s' is not supported", text_of(name)))
    return collect(value, function(item)
      if (test or values.is_true)(follow(item, path), test_arguments) == wanted then return item end
    end)
  end
end

filters.select, filters.selectattr = selection(true, false), selection(true, true)
filters.reject, filters.rejectattr = selection(false, false), selection(false, true)

return filters
