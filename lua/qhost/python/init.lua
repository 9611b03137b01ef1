-- The bridge to Python: calls of any function, with plain values, in child processes.
local Pool = require "qhost.python.pool"
local clock = require("qhost.native.system").clock
local fail = require "qhost.fail"
local is_finite = require "qhost.is_finite"
local json = require "qhost.json"
local options = require "qhost.options"
local progress = require "qhost.progress"
local tasks = require "qhost.tasks"

local python = {}

local WAIT_SLICE = 0.05 -- seconds between looks at time-outs and at Ctrl-C

---A call that may still be under way.
---@class qhost.PythonCall
---@internal
---@field id integer
---@field name string
---@field request string
---@field pool qhost.python.Pool
---@field losses integer how often its worker hung or died
---@field has_timed_out? boolean
---@field started_at? number
---@field kind? string of its reply
---@field payload? string
---@field failure? string why it has no reply
local Call = {}
Call.__index = Call

---@param call qhost.PythonCall
---@return boolean
local function has_ended(call) return (call.kind or call.failure) ~= nil end

---Whether `result` would return at once.
---@return boolean
function Call:done()
  if not has_ended(self) then self.pool:advance() end
  return has_ended(self)
end

---Waits until one of the calls has ended, and returns its index. Nil if `seconds` pass first.
---@param calls qhost.PythonCall[]
---@param seconds? number
---@return integer? index
function python.wait_any(calls, seconds)
  local deadline, pools, seen, is_late = clock() + (seconds or math.huge), {}, {}, #calls == 0
  while true do
    for index, call in ipairs(calls) do
      if has_ended(call) then return index end
      if not seen[call.pool] then
        pools[#pools + 1], seen[call.pool] = call.pool, true
      end
    end
    if is_late then return nil end
    Pool.wait(pools, math.min(deadline - clock(), WAIT_SLICE))
    is_late = clock() >= deadline
  end
end
jit.off(python.wait_any) -- Ctrl-C's hook runs only in the interpreter

---@internal
Call.wait_any = python.wait_any

local FLOATS = { nan = 0 / 0, inf = math.huge, ["-inf"] = -math.huge }

---@param value any
---@return any
local function with_floats(value)
  if type(value) ~= "table" then return value end
  if FLOATS[value.__float__] then return FLOATS[value.__float__] end
  for key, item in pairs(value) do
    value[key] = with_floats(item)
  end
  return value
end

local LONG_NUMBER = "%f[%d.]" .. ("%d"):rep(16) -- 2^53 has 16 digits
local warned = {} ---@type table<string, true>

---Names the first value in `container` that `is_large` picks, once for each function.
---@param container table
---@param is_large fun(container: table, key: any): boolean
---@param name string the function's
---@param format string of the message, with the name and the value
local function warn_of_large(container, is_large, name, format)
  for key, value in pairs(container) do
    if type(value) == "table" then
      warn_of_large(value, is_large, name, format)
    elseif is_large(container, key) and not warned[name .. format] then
      progress.sayf(format, name, type(value) == "number" and ("%.0f"):format(value) or value)
      warned[name .. format] = true
    end
  end
end

local RETURNED =
  "warning: %s returned the integer %s. Lua's numbers are exact only up to 2^53, so it arrives as text"
local GIVEN = "warning: %s is given %s, which is beyond 2^53, so Lua may have rounded it and Python gets a float;"
  .. " pass such an integer as text"

---@type fun(container: table, key: any): boolean
local function is_digits(container, key)
  return type(container[key]) == "string" and json.literal(container, key) ~= nil
end

---Whether a number looks like an integer that Lua may have rounded. Beyond 2^64, it is taken to be meant as a float.
---@type fun(container: table, key: any): boolean
local function is_inexact(container, key)
  local size = type(container[key]) == "number" and math.abs(container[key]) or 0
  return size > 2 ^ 53 and size <= 2 ^ 64 and not json.large_integer(container, key)
end

---Waits for the call, and returns true and its value, or false and what went wrong.
---@return boolean ok, any value
---@internal
function Call:outcome()
  if not self:done() then
    tasks.await(self --[[@as qhost.Pending]])
  end
  python.wait_any { self }
  if self.failure then return false, self.failure end
  local ok, value = pcall(json.decode, self.payload)
  if ok and self.payload:find(LONG_NUMBER) then
    warn_of_large(json.decode(("[%s]"):format(self.payload)), is_digits, self.name, RETURNED)
  end
  if self.kind == "floats" then value = with_floats(value) end
  if value == json.null then value = nil end
  return ok and self.kind ~= "error", value
end

---Waits for the call, and returns its value or raises its error. In an episode, the others go on meanwhile.
---@return any
function Call:result()
  local ok, value = self:outcome()
  if not ok then fail("%s: %s", self.name, value) end
  return value
end

---What q.python.kwargs gives.
---@class qhost.PythonKeywords
---@field package values table<string, any>
local Keywords = {}

---Keyword arguments, to give after the others.
---@param values table<string, any>
---@return qhost.PythonKeywords
function python.kwargs(values)
  if type(values) ~= "table" or values[1] ~= nil then fail "q.python.kwargs: expected values by name" end
  return setmetatable({ values = values }, Keywords)
end

---JSON would turn NaN or an infinity into None.
---@param value any
local function check_finite(value)
  if type(value) == "number" and not is_finite(value) then fail("can't pass %s to Python", value) end
  for _, item in pairs(type(value) == "table" and value or {}) do
    check_finite(item)
  end
end

---A Python function. Calling it waits for its value.
---@class qhost.PythonFunction
---@internal
---@field target string
---@field name string for messages
---@field package pool qhost.python.Pool
local Function = {}
Function.__index = Function

local last_id = 0

---Starts a call, and returns at once.
---@param ... any numbers, text, booleans, nil and tables of them, and last any q.python.kwargs
---@return qhost.PythonCall
function Function:start(...)
  options.check_self(self, Function, "f", "start")
  local arguments, keywords = {}, json.object()
  for i = 1, select("#", ...) do
    local value = select(i, ...)
    if getmetatable(value) == Keywords then
      keywords = json.object(json.copy(value.values))
    else
      arguments[#arguments + 1] = value == nil and json.null or value
    end
  end
  last_id = last_id + 1
  local message = { last_id, self.target, arguments, keywords, self.pool.limits.threads > 1 }
  local request = json.encode(message) .. "\n"
  if request:find("null", 1, true) then check_finite(message) end
  warn_of_large(message, is_inexact, self.name, GIVEN)
  local call =
    setmetatable({ id = last_id, name = self.name, request = request, pool = self.pool, losses = 0 }, Call)
  self.pool:add(call)
  return call
end

---@param ... any
---@return any
function Function:__call(...) return self:start(...):result() end

---@param target any
---@param pool qhost.python.Pool
---@param name? string
---@return qhost.PythonFunction
local function new_function(target, pool, name)
  if type(target) ~= "string" or not target:find "^.+:[%a_][%w_.]*$" then
    fail("expected a Python function as FILE.py:NAME or MODULE:NAME, got %s", tostring(target))
  end
  return setmetatable({ target = target, name = name or target, pool = pool }, Function)
end

---Another function that runs in the same processes, and so sees the same globals.
---@param target string
---@return qhost.PythonFunction
---@internal
function Function:sibling(target)
  return new_function(
    target,
    self.pool,
    type(target) == "string" and target:find "^qhost%." and self.name or nil
  )
end

---Ends its processes. A later call starts new ones.
function Function:close() self.pool:close() end

---@class qhost.PythonOptions
---@field workers? integer processes, which start as they are needed
---@field threads? integer calls at once in each, for a function that mostly waits
---@field timeout? number seconds for one call
---@field retries? integer further tries after a time-out or a crash
---@internal
---@field name? string for messages

local OPTIONS = {
  workers = { type = "integer", min = 1, max = 1024, default = 1 },
  threads = { type = "integer", min = 1, max = 4096, default = 1 },
  timeout = { type = "number", min = 0.001, default = 600 },
  retries = { type = "integer", min = 0, default = 0 },
  name = { type = "string" },
}

---A function of a Python file or module. QHOST_PYTHON names the interpreter, by default python3.
---@param target string FILE.py:NAME or MODULE:NAME
---@param opts? qhost.PythonOptions
---@return qhost.PythonFunction
function python.func(target, opts)
  local o = options.check("q.python.func", opts, OPTIONS)
  return new_function(target, Pool.new(o), o.name)
end

return python
