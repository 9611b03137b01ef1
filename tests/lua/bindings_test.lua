-- Every native function and method gets a good call, and then that call with each argument and field made wrong.
-- Nothing may crash, and a wrong type or a closed handle must be an error. binding_examples.lua has the good calls.
local ffi = require "ffi"
local t = require "tests.lua.testing"

ffi.cdef "int chdir(const char *path);"

local folder = t.folder()
local examples = require "tests.lua.binding_examples"(folder)
local described = ""
for name in pairs(package.preload) do
  local file = name:match "^qhost%.native%.(.*)"
  if file then described = described .. t.read("lua/types/" .. file .. ".lua") end
end
assert(ffi.C.chdir(folder) == 0) -- a wrong string or number may be taken for a path
require("qhost.native.system").setenv("no_proxy", "*")

local closed = require("qhost.native.progress").new "closed"
closed:close()
local cycle = {}
cycle[1] = cycle

local NEVER_RIGHT = { coroutine.create(print), closed, io.stderr, ffi.new "int" }
local OTHER_TYPES = { true, false, print, {}, { {} }, cycle }
local SMALL_NUMBERS = { 0, -1, 0 / 0, -math.huge }
local NUMBERS = { 0.5, 999, 2 ^ 31 - 1, 2 ^ 31, 2 ^ 53, 1e300, math.huge }
local STRINGS = { "x", "a\0b", "\255%s%n", ("x"):rep(4100) }

-- What may take the place of `good`, as { value, whether it must be refused }.
local function wrong_values(good, rule)
  local lists = { NEVER_RIGHT, OTHER_TYPES }
  if rule ~= "address" then table.insert(lists, SMALL_NUMBERS) end
  if rule ~= "address" and rule ~= "small" then
    table.insert(lists, NUMBERS)
    table.insert(lists, STRINGS)
    if type(good) == "string" and not good:find(folder, 1, true) then
      table.insert(lists, { "", good:sub(1, -2), good .. good })
    end
  end
  if type(good) == "table" and good[1] then
    table.insert(lists, { { unpack(good, 2) }, { good[1], unpack(good) } })
  end
  if type(good) == "userdata" then table.insert(lists, { examples.other_handle }) end
  local is_typed, values = rule ~= "any" and type(good) ~= "boolean", { { nil, false } }
  for _, list in ipairs(lists) do
    for _, value in ipairs(list) do
      local is_other_handle = type(good) == "userdata" and value and getmetatable(value) ~= getmetatable(good)
      table.insert(values, { value, is_typed and (list == NEVER_RIGHT or is_other_handle) })
    end
  end
  return values
end

-- Each argument, and each field at any depth, as a list of keys.
local function places(holder, path, found)
  for key, value in pairs(holder) do
    found[#found + 1] = { unpack(path) }
    table.insert(found[#found], key)
    if type(value) == "table" then places(value, found[#found], found) end
  end
  return found
end

local function reach(arguments, path)
  for i = 1, #path - 1 do
    arguments = arguments[path[i]]
  end
  return arguments, path[#path]
end

local function check(body, example)
  local function call(arguments)
    local ok, raised = pcall(body, unpack(arguments, 1, table.maxn(arguments)))
    return ok or raised == example.ends_with, raised
  end
  assert(call { example.make() })
  call {}
  local arguments = { example.make() }
  for _, path in ipairs(places(arguments, {}, {})) do
    local holder, key = reach(arguments, path)
    local is_handle = type(holder[key]) == "userdata" and holder[key].close
    for _, wrong in ipairs(wrong_values(holder[key], example[key] or example[path[1]])) do
      holder, key = reach(arguments, path)
      local good = holder[key]
      holder[key] = wrong[1]
      local accepted = call(arguments)
      holder[key] = good
      if accepted and wrong[2] then
        error(("argument %s takes %s"):format(table.concat(path, "."), wrong[1]))
      end
      if accepted then arguments = { example.make() } end
    end
    if is_handle then
      holder, key = reach(arguments, path)
      holder[key]:close()
      t.raises("is closed", body, unpack(arguments))
      arguments = { example.make() }
    end
  end
  examples.close_all()
end

local function test(name, body)
  t.test(name, function()
    local example = examples.calls[name]
    assert(example ~= nil, "give it an example in tests/lua/binding_examples.lua")
    if type(example) == "string" then t.skip(example) end
    check(body, example)
  end)
end

for name in pairs(package.preload) do
  local module = name:match "^qhost%.native%.(.*)"
  for field, value in pairs(module and require(name) or {}) do
    if type(value) == "function" then test(module .. "." .. field, value) end
  end
end

-- Those calls have made a handle of each kind, and so its metatable.
local kinds = {}
for kind, metatable in pairs(debug.getregistry()) do
  local methods = type(metatable) == "table" and rawget(metatable, "__index")
  if type(methods) == "table" and methods.close and methods.close == metatable.__gc then
    kinds[kind] = methods
  end
end

local tested = {}
for kind, methods in pairs(kinds) do
  for name, method in pairs(methods) do
    tested[name] = true
    if name ~= "close" then test(kind .. ":" .. name, method) end
  end
  t.test(kind .. ":close", function()
    for _, value in ipairs { 1, "x", {}, io.stderr } do
      t.raises(kind .. " expected", methods.close, value)
    end
  end)
end

t.test("every method in lua/types was reached", function()
  for name in described:gmatch "\nfunction %w+:([%w_]+)" do
    assert(tested[name] or examples.unreachable[name], name)
  end
end)

t.test("a handle outlives those that it was made from", examples.outlive_parents)

t.finish()
