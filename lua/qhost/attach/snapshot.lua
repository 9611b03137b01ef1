-- A copy of the recipe's Lua state, to tell what an input changed and to put it back.
local inspect = require "qhost.inspect"
local random = require "qhost.random"
local scope = require "qhost.attach.scope"
local tables = require "qhost.tables"

local snapshot = {}

local MAX_ENTRIES, MAX_LIST = 1e6, 1e5 -- in all, and in one list; a data set isn't worth copying

local Random = getmetatable(random.new(0))

---How the fields of a table count. A `stream` is always put back. An `object` is the library's, and may have to
---agree with something outside Lua, so only an assignment changes it. Its private parts are `hidden`, and left alone.
---@alias qhost.Standing "data"|"stream"|"object"|"hidden"

---@class qhost.Change
---@field path string
---@field is_spelt boolean whether `path` is Lua that can be assigned to
---@field owner? table
---@field key any
---@field standing qhost.Standing
---@field old any
---@field new any
---@field set fun(value: any)

---@class qhost.StateCopy
---@field seen table<any, true>
---@field tables { value: table, copy: table, path: string, standing: qhost.Standing }[]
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

---@param standing qhost.Standing of a table
---@param key any
---@return boolean
function snapshot.is_private(standing, key)
  return standing == "object" and type(key) == "string" and key:find "^_" ~= nil
end

---@param value table
---@param key any under which it was found
---@param parent qhost.Standing
---@param kept table<table, true>
---@return qhost.Standing
local function standing_of(value, key, parent, kept)
  if parent == "stream" or key == "_sampler" or debug.getmetatable(value) == Random then return "stream" end
  if kept[value] then return "data" end
  local is_weak = rawget(debug.getmetatable(value) or {}, "__mode")
  if parent == "hidden" or is_weak or snapshot.is_private(parent, key) then return "hidden" end
  return (parent == "object" or is_library_object(value)) and "object" or "data"
end

---Goes breadth first, so that each table gets its shortest path, and the nearest ones are within the budget.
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
  local function meet(value, path, key, parent)
    if self.seen[value] or (type(value) ~= "table" and type(value) ~= "function") then return end
    self.seen[value], queue[#queue + 1] = true, { value, key and path_to(path, key) or path, key, parent }
  end
  local function watch(cell, path)
    table.insert(self.cells, { cell = cell, old = cell.get(), path = path })
    meet(cell.get(), path, nil, "data")
  end
  for _, name in ipairs(tables.sorted_keys(cells)) do
    watch(cells[name], name)
  end
  for value in pairs(kept) do
    meet(value, "?", nil, "data")
  end
  for _, item in ipairs(queue) do
    local value, path = item[1], item[2]
    if type(value) == "function" and item[4] ~= "hidden" and not scope.is_library(value) then
      for index = 1, debug.getinfo(value, "u").nups do
        local id, name = debug.upvalueid(value, index), debug.getupvalue(value, index)
        if not upvalues[id] then watch(scope.upvalue_cell(value, index), "?" .. name) end
        upvalues[id] = true
      end
    elseif type(value) == "table" then
      local standing, copy = standing_of(value, item[3], item[4], kept), {}
      if standing == "stream" or (budget > 0 and #value <= MAX_LIST) then
        for key, field in pairs(value) do
          copy[key], budget = field, budget - 1
          if item[3] ~= "_sampler" then meet(field, path, key, standing) end
        end
        if item[3] == "_sampler" then table.insert(self.samplers, value) end
        if standing ~= "hidden" then
          table.insert(self.tables, { value = value, copy = copy, path = path, standing = standing })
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
    change.is_spelt, change.path = not change.path:find "?", change.path:gsub("^%?", "")
    changes[#changes + 1] = change
  end
  for _, watched in ipairs(self.cells) do
    local path, old, new = watched.path, watched.old, watched.cell.get()
    local twin = named[path:sub(2)] -- a local is met again as the upvalue of each function that uses it
    if differ(old, new) and not (path:find "^%?" and twin and not differ(twin.old, old)) then
      add { path = path, standing = "data", old = old, new = new, set = watched.cell.set }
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
        standing = watched.standing,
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
