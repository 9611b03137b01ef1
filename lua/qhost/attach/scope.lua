-- The names that attached code sees: the session's own variables, then the recipe's locals, then the rest.
local fail = require "qhost.fail"
local globals = require "qhost.script.globals"
local options = require "qhost.options"
local tables = require "qhost.tables"

local scope = {}

---A variable, or a table's field.
---@class qhost.Cell
---@field get fun(): any
---@field set fun(value: any)

---@class qhost.Scope
---@field own table<string, any> the session's variables
---@field locals table<string, qhost.Cell> the recipe's
---@field offered table<string, any>
---@field assigned table<string, true> the names that have been assigned since this was last emptied
---@field environment table for typed code
local Scope = {}
Scope.__index = Scope

---@param code function
---@return boolean
function scope.is_library(code)
  local source = debug.getinfo(code, "S").source
  return source:find "^@lua/qhost/" ~= nil or source == "=[C]"
end

---@param code function
---@param index integer
---@return qhost.Cell
function scope.upvalue_cell(code, index)
  return {
    get = function() return (select(2, debug.getupvalue(code, index))) end,
    set = function(value) debug.setupvalue(code, index, value) end,
  }
end

---A local of the running function `code`. Another coroutine can't see its frame, and gets the last value.
---@param code function
---@param index integer
---@return qhost.Cell
local function local_cell(code, index)
  local last
  local function find_level()
    for level = 2, math.huge do
      local frame = debug.getinfo(level, "f")
      if not frame or frame.func == code then return frame and level - 1 end
    end
  end
  local cell = {}
  function cell.get()
    local level = find_level()
    if level then last = select(2, debug.getlocal(level, index)) end
    return last
  end
  function cell.set(value)
    debug.setlocal(find_level() or fail "a coroutine can't assign to a recipe's local", index, value)
    jit.flush() -- compiled code takes a local that the recipe never assigns for a constant
  end
  cell.get()
  return cell
end

---Finds the variables of the user's functions on the stack. Inner ones hide outer ones.
function Scope:find_locals()
  self.locals = {}
  for level = 2, math.huge do
    local frame, found = debug.getinfo(level, "fu"), {}
    if not frame then return end
    if not scope.is_library(frame.func) then
      for index = 1, frame.nups do
        found[debug.getupvalue(frame.func, index)] = scope.upvalue_cell(frame.func, index)
      end
      for index = 1, math.huge do
        local name = debug.getlocal(level, index)
        if not name then break end
        if not name:find "^%(" then found[name] = local_cell(frame.func, index) end
      end
    end
    for name, cell in pairs(found) do
      self.locals[name] = self.locals[name] or cell
    end
  end
end

---@return table<string, any>
function Scope:all()
  local locals = {}
  for name, cell in pairs(self.locals) do
    locals[name] = cell.get()
  end
  return tables.merge(_G, self.offered, locals, self.own)
end

---@param name string
---@return any
function Scope:get(name)
  if self.own[name] ~= nil then return self.own[name] end
  if self.locals[name] then return self.locals[name].get() end
  local value = self.offered[name] or rawget(_G, name)
  if value ~= nil then return value end
  self:refuse_setting(name)
  fail("unknown name '%s'%s", name, options.suggest(name, self:all()))
end

---@param name string
function Scope:refuse_setting(name)
  if rawget(self.offered.cfg, name) ~= nil then fail("%s is a setting: write cfg.%s", name, name) end
end

---@param name string
---@param value any
function Scope:set(name, value)
  self.assigned[name] = true
  if self.own[name] == nil and self.locals[name] then return self.locals[name].set(value) end
  if self.own[name] == nil then self:refuse_setting(name) end
  self.own[name] = value
end

---A typed `local` belongs to the session, except that `local function f` replaces the recipe's function `f`.
---@param name string
---@param value any
function Scope:declare(name, value)
  local hidden = self.locals[name] and self.locals[name].get()
  if type(value) == "function" and type(hidden) == "function" then return self:set(name, value) end
  self.own[name], self.assigned[name] = value, true
end

---@param offered table<string, any> with the run's settings as `cfg`
---@return qhost.Scope
function scope.new(offered)
  local self = setmetatable({ own = {}, locals = {}, offered = offered, assigned = {} }, Scope)
  self.environment = setmetatable({}, {
    __index = function(_, name) return self:get(name) end,
    __newindex = function(_, name, value) self:set(name, value) end,
  })
  globals.scopes[self.environment] = self
  return self
end

return scope
