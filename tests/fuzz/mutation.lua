-- Changes one place in a JSON value.
local json = require "qhost.json"

local mutation = {}

local NUMBERS = {
  0,
  1,
  -1,
  2,
  3,
  0.5,
  16,
  17,
  255,
  1024,
  2 ^ 14,
  2 ^ 20,
  2 ^ 31 - 1,
  2 ^ 31,
  2 ^ 32,
  2 ^ 53,
  1e38,
  1e300,
  1e-45,
}
local TEXTS = { "", " ", "\0", "%", "%s", "..", "../x", "*", "é", "1", "nan" }

local function pick(list) return list[math.random(#list)] end

-- Every place in `holder`, as a table and a key.
local function places(holder, found)
  for key, value in pairs(holder) do
    found[#found + 1] = { holder, key }
    if type(value) == "table" then places(value, found) end
  end
  return found
end

local function other_value(old, words, all)
  local donor = pick(all)
  local copy = json.decode(json.encode(donor[1][donor[2]]))
  return pick {
    pick(NUMBERS),
    pick(TEXTS),
    pick(words),
    pick { true, false, json.null, {}, json.object() },
    copy,
    pick { { old }, { old, copy }, { [pick(words)] = old } },
    type(old) == "number" and pick { old + 1, old - 1, old * 2, old / 2 } or pick(words),
    type(old) == "string" and pick { old:rep(2), old:rep(30), old:upper(), old:sub(2) } or pick(NUMBERS),
  }
end

function mutation.change(value, words)
  local root = { value }
  local all = places(root, {})
  local holder, key = unpack(pick(all))
  local new = other_value(holder[key], words, all)
  local action = holder == root and "replace" or pick { "replace", "replace", "add", "remove" }
  if action == "replace" then
    holder[key] = new
  elseif type(key) == "string" then
    holder[action == "add" and pick(words) or key] = action == "add" and new or nil
  elseif action == "add" then
    table.insert(holder, key, new)
  else
    table.remove(holder, key)
  end
  return root[1]
end

return mutation
