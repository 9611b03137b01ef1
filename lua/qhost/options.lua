-- Checks a table of options against a schema, so that a misspelt key is an error and never a default.
local fail = require "qhost.fail"

local options = {}

---@class qhost.Option
---@field type string Lua types or "integer", joined by "|"
---@field default? any
---@field required? boolean
---@field min? number
---@field max? number
---@field choices? string[] what a string may be

---Edits, counting a swap of neighbours as one, that turn `a` into `b`.
---@param a string
---@param b string
---@return integer
local function distance(a, b)
  local rows = {}
  for i = 0, #a do
    local row = { [0] = i }
    for j = 1, #b do
      if i == 0 then
        row[j] = j
      else
        local change = a:byte(i) == b:byte(j) and 0 or 1
        row[j] = math.min(rows[i - 1][j] + 1, row[j - 1] + 1, rows[i - 1][j - 1] + change)
        if i > 1 and j > 1 and a:byte(i) == b:byte(j - 1) and a:byte(i - 1) == b:byte(j) then
          row[j] = math.min(row[j], rows[i - 2][j - 2] + 1)
        end
      end
    end
    rows[i] = row
  end
  return rows[#a][#b]
end

---The end of a message about an unknown name: " (did you mean 'x'?)", or "" when no known one is near it.
---@param name any
---@param known table<any, any> the valid names, as keys
---@return string
function options.suggest(name, known)
  local nearest, least = nil, math.huge
  local wanted = tostring(name):sub(1, 64):lower()
  for candidate in pairs(known) do
    if type(candidate) == "string" then
      local edits = distance(wanted, candidate:lower())
      local is_near = edits <= math.ceil(#wanted / 3) or (#wanted >= 3 and candidate:find(wanted, 1, true))
      if is_near and (edits < least or (edits == least and candidate < nearest)) then
        nearest, least = candidate, edits
      end
    end
  end
  return nearest and (" (did you mean '%s'?)"):format(nearest) or ""
end

---What `value` should have been, or nil if it is sound.
---@param value any
---@param option qhost.Option|qhost.Setting
---@return string?
local function expectation(value, option)
  local kind, types = type(value), "|" .. option.type .. "|"
  local whole = kind == "number" and value % 1 == 0
  if not (types:find("|" .. kind .. "|", 1, true) or (whole and types:find("|integer|", 1, true))) then
    return "of type " .. option.type:gsub("|", " or ")
  elseif kind == "number" then
    if value ~= value then return "a number" end
    if option.min and value < option.min then return "at least " .. option.min end
    if option.max and value > option.max then return "at most " .. option.max end
  elseif kind == "string" and option.choices then
    for _, choice in ipairs(option.choices) do
      if value == choice then return nil end
    end
    return "one of " .. table.concat(option.choices, ", ")
  end
  return nil
end

---What is wrong with `value`, such as "must be at least 1, got 0", or nil.
---@param value any
---@param option qhost.Option|qhost.Setting
---@return string?
function options.fault(value, option)
  local expected = expectation(value, option)
  if not expected then return nil end
  return ("must be %s, got %s"):format(expected, type(value) == "string" and ("%q"):format(value) or value)
end

---Returns a copy of `given` with the defaults filled in.
---@param caller string names the function in messages
---@param given table?
---@param schema table<string, qhost.Option>
---@return table<string, any>
function options.check(caller, given, schema)
  if given == nil then given = {} end
  if type(given) ~= "table" then fail("%s: options must be a table, got %s", caller, type(given)) end
  for key in pairs(given) do
    if not schema[key] then
      fail("%s: unknown option '%s'%s", caller, tostring(key), options.suggest(key, schema))
    end
  end
  local checked = {}
  for key, option in pairs(schema) do
    local value = given[key]
    if value == nil then
      if option.required then fail("%s: option '%s' is required", caller, key) end
      value = option.default
    else
      local fault = options.fault(value, option)
      if fault then fail("%s: option '%s' %s", caller, key, fault) end
    end
    checked[key] = value
  end
  return checked
end

---Catches `object.method(...)` written for `object:method(...)`.
---@param self any
---@param class table
---@param noun string
---@param method string
function options.check_self(self, class, noun, method)
  if getmetatable(self) ~= class then fail("call it with a colon: %s:%s(...)", noun, method) end
end

return options
