-- What Tab offers. It only looks into tables, so none of the user's code runs.
local tables = require "qhost.tables"

local completion = {}

local KEYWORDS = "and break do else elseif end false for function if in local nil not or repeat return then "
  .. "true until while"
local MAX_INHERITANCE = 8

---The fields of `value`, with those that it inherits.
---@param value any
---@return table<any, any>
local function members_of(value)
  local members = {}
  for _ = 1, MAX_INHERITANCE do
    for key, member in pairs(type(value) == "table" and value or {}) do
      if members[key] == nil then members[key] = member end
    end
    value = rawget(debug.getmetatable(value) or {}, "__index")
    if type(value) ~= "table" then break end
  end
  return members
end

---Splits the end of a line, such as `x = groups[1].te`, into "groups[1]." and "te".
---@param line string
---@return string path empty before a variable's name
---@return string start of the name
function completion.split(line)
  local path, start = line:reverse():match("^[%w_.:%[%]]*"):reverse():match "^(.-)([%w_]*)$"
  local unclosed = path:gsub("%b[]", function(index) return ("_"):rep(#index) end):match "^.*%[()"
  return path:sub(unclosed or 1):match "^.*%.%.(.*)" or path:sub(unclosed or 1), start
end

---The names that may follow `path`. A function's ends with "(".
---@param variables table<string, any>
---@param path string
---@return string[]
function completion.names_after(variables, path)
  local members, names = variables, {}
  for key in path:gmatch "[%w_]+" do
    members = members_of(members[tonumber(key) or key])
  end
  for _, key in ipairs((path == "" or path:find "[.:]$") and tables.sorted_keys(members) or {}) do
    local is_function = type(members[key]) == "function"
    if type(key) == "string" and key:find "^%a[%w_]*$" and (is_function or not path:find ":$") then
      names[#names + 1] = key .. (is_function and "(" or "")
    end
  end
  for keyword in (path == "" and KEYWORDS or ""):gmatch "%a+" do
    names[#names + 1] = keyword
  end
  return names
end

---@param names string[]
---@param start string
---@return string addition what all the names with that start go on with
---@return string[] choices those names, when they have nothing more in common
function completion.choose(names, start)
  local matching, shared = {}, nil
  for _, name in ipairs(names) do
    if name:sub(1, #start) == start then
      matching[#matching + 1], shared = name, shared or name
      while name:sub(1, #shared) ~= shared do
        shared = shared:sub(1, -2)
      end
    end
  end
  local addition = (shared or ""):sub(#start + 1)
  return addition, addition == "" and #matching > 1 and matching or {}
end

return completion
