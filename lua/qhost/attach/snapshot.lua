-- A copy of the recipe's Lua state, to find what an input changed and to undo it.
local inspect = require "qhost.inspect"
local is_sampler = require("qhost.model.inference").is_sampler
local random = require "qhost.random"
local scope = require "qhost.attach.scope"
local tables = require "qhost.tables"

local snapshot = {}

local MAX_ENTRIES, MAX_LIST = 1e6, 1e5 -- in all, and in one list; a data set isn't worth copying

local Random = getmetatable(random.new(0))

---How a change to a table's fields is treated:
---  "data"    is journalled if the input assigns, and is otherwise undone
---  "rng"     a generator or a sampler's seed: is always undone
---  "object"  the library's, which may mirror native state: is journalled if the input assigns, and otherwise stays
---  "hidden"  an object's private parts: is ignored
---@alias qhost.Category "data"|"rng"|"object"|"hidden"

---@class qhost.Change
---@field path string
---@field is_assignable boolean whether `path` is Lua that can be assigned to
---@field owner? table
---@field key any
---@field category qhost.Category
---@field old any
---@field new any
---@field set fun(value: any)

---@class qhost.StateCopy
---@field seen table<any, true>
---@field tables { value: table, copy: table, path: string, category: qhost.Category }[]
---@field cells { cell: qhost.Cell, old: any, path: string }[]
---@field samplers qhost.Sampler[]
local StateCopy = {}
StateCopy.__index = StateCopy

---@param value table
---@return boolean
local function is_library_object(value)
  local metatable = debug.getmetatable(value) or {}
  local methods = rawget(metatable, "__index")
  for _, method in pairs(type(methods) == "table" and methods or {}) do
    if type(method) == "function" then return scope.is_library(method) end
  end
  return false
end

---@param path string
---@param key any
---@return string
local function path_to(path, key)
  if type(key) == "string" and key:find "^[%a_][%w_]*$" then return path .. "." .. key end
  return ("%s[%s]"):format(
    path,
    (type(key) == "string" or type(key) == "number") and inspect.format(key) or "?"
  )
end

---@param category qhost.Category of a table
---@param key any
---@return boolean
function snapshot.is_private(category, key)
  return category == "object" and type(key) == "string" and key:find "^_" ~= nil
end

---@param value table
---@param key any under which it was found
---@param parent qhost.Category
---@param kept table<table, true>
---@return qhost.Category
local function category_of(value, key, parent, kept)
  if parent == "rng" or is_sampler(value) or debug.getmetatable(value) == Random then return "rng" end
  if kept[value] then return "data" end
  local is_weak = rawget(debug.getmetatable(value) or {}, "__mode")
  if parent == "hidden" or is_weak or snapshot.is_private(parent, key) then return "hidden" end
  return (parent == "object" or is_library_object(value)) and "object" or "data"
end

---Goes breadth first, so that each table gets its shortest path, and the nearest ones are within the budget.
---A path has a "?" where Lua can't spell it, as for an upvalue.
---@param cells table<string, qhost.Cell> the variables to start from
---@param kept table<table, true> what run:keep holds, which is plain data whatever its class
---@param skipped any[] what it must not look into
---@return qhost.StateCopy
function snapshot.take(cells, kept, skipped)
  local self = setmetatable({ seen = {}, tables = {}, cells = {}, samplers = {} }, StateCopy)
  local queue, budget, upvalues = {}, MAX_ENTRIES, {}
  for _, value in ipairs(skipped) do
    self.seen[value] = true
  end
  local function enqueue(value, path, key, parent)
    if self.seen[value] or (type(value) ~= "table" and type(value) ~= "function") then return end
    self.seen[value] = true
    queue[#queue + 1] =
      { value = value, path = key and path_to(path, key) or path, key = key, parent = parent }
  end
  local function watch(cell, path)
    table.insert(self.cells, { cell = cell, old = cell.get(), path = path })
    enqueue(cell.get(), path, nil, "data")
  end
  for _, name in ipairs(tables.sorted_keys(cells)) do
    watch(cells[name], name)
  end
  for value in pairs(kept) do
    enqueue(value, "?", nil, "data")
  end
  for _, item in ipairs(queue) do
    local value, path = item.value, item.path
    if type(value) == "function" and item.parent ~= "hidden" and not scope.is_library(value) then
      for index = 1, debug.getinfo(value, "u").nups do
        local id, name = debug.upvalueid(value, index), debug.getupvalue(value, index)
        if not upvalues[id] then watch(scope.upvalue_cell(value, index), "?" .. name) end
        upvalues[id] = true
      end
    elseif type(value) == "table" then
      local category, copy = category_of(value, item.key, item.parent, kept), {}
      if category == "rng" or (budget > 0 and #value <= MAX_LIST) then
        for key, field in pairs(value) do
          copy[key], budget = field, budget - 1
          if not is_sampler(value) then enqueue(field, path, key, category) end
        end
        if is_sampler(value) then table.insert(self.samplers, value) end
        if category ~= "hidden" then
          table.insert(self.tables, { value = value, copy = copy, path = path, category = category })
        end
      end
    end
  end
  return self
end

---@param a any
---@param b any
---@return boolean
local function differ(a, b) return not rawequal(a, b) and (a == a or b == b) end

---@return qhost.Change[]
function StateCopy:changes()
  local changes, named = {}, {}
  local function add(change)
    change.is_assignable, change.path = not change.path:find "?", change.path:gsub("^%?", "")
    changes[#changes + 1] = change
  end
  for _, watched in ipairs(self.cells) do
    local path, old, new = watched.path, watched.old, watched.cell.get()
    -- A local is found again as an upvalue of each function that uses it.
    local as_local = path:find "^%?" and named[path:sub(2)]
    if differ(old, new) and not (as_local and not differ(as_local.old, old)) then
      add { path = path, category = "data", old = old, new = new, set = watched.cell.set }
      named[path] = watched
    end
  end
  for _, watched in ipairs(self.tables) do
    local owner, keys = watched.value, {}
    for _, fields in ipairs { watched.copy, owner } do
      for key in pairs(fields) do
        keys[key] = differ(watched.copy[key], rawget(owner, key)) or nil
      end
    end
    for _, key in ipairs(next(keys) ~= nil and tables.sorted_keys(keys) or {}) do
      add {
        path = path_to(watched.path, key),
        owner = owner,
        key = key,
        category = watched.category,
        old = watched.copy[key],
        new = rawget(owner, key),
        set = function(value) rawset(owner, key, value) end,
      }
    end
  end
  return changes
end

---@param changes qhost.Change[]
---@param side "old"|"new"
function snapshot.apply(changes, side)
  for _, change in ipairs(changes) do
    change.set(change[side])
  end
  jit.flush() -- compiled code takes an upvalue that is never assigned for a constant
end

---Lua source for `value`.
---@param value any
---@param shared table<any, true> tables whose identity matters, to which those in `value` are added
---@return string? source nil unless it is plain data
function snapshot.literal(value, shared)
  if type(value) == "number" then
    local short = tonumber(tostring(value)) == value and tostring(value) or ("%.17g"):format(value)
    return ({ inf = "1/0", ["-inf"] = "-1/0", nan = "0/0" })[short] or short
  end
  if value == nil or type(value) == "boolean" or type(value) == "string" then return inspect.format(value) end
  if type(value) ~= "table" or shared[value] or debug.getmetatable(value) then return nil end
  shared[value] = true
  local fields = {}
  for i, key in ipairs(tables.sorted_keys(value)) do
    local name, field = snapshot.literal(key, shared), snapshot.literal(value[key], shared)
    if not (name and field) then return nil end
    fields[i] = ("[%s] = %s"):format(name, field)
  end
  return "{ " .. table.concat(fields, ", ") .. " }"
end

return snapshot
