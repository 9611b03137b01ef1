-- An agent's tools: their schemas, and running a call. A call that fails gives the model its error as the result.
local fail = require "qhost.fail"
local is_finite = require "qhost.is_finite"
local json = require "qhost.json"
local options = require "qhost.options"
local progress = require "qhost.progress"
local python = require "qhost.python"
local reply = require "qhost.reply"
local trim = require("qhost.text").trim

local tools = {}

---@class qhost.Tool
---@field name? string by default a Python function's own, as are the next two
---@field description? string
---@field parameters? table a JSON schema, or the type of each argument, such as { expression = "string" }
---@field run string|qhost.PythonFunction|fun(arguments: table, problem: any, episode: qhost.Sequence): any or FILE.py:NAME

local TOOL = {
  name = { type = "string" },
  description = { type = "string" },
  parameters = { type = "table" },
  run = { type = "function|string|table", required = true },
}

local PYTHON = { threads = 256, timeout = 60 } -- tools mostly wait

---@type table<string, fun(value: any): boolean>
local TYPES = {
  string = function(value) return type(value) == "string" end,
  number = function(value) return type(value) == "number" end,
  integer = function(value) return type(value) == "number" and value % 1 == 0 end,
  boolean = function(value) return type(value) == "boolean" end,
  array = json.is_list,
  object = json.is_object,
  null = function(value) return value == json.null end,
}

---@param caller string
---@param given table
---@return table schema
local function schema_of(caller, given)
  if given.type == "object" or type(given.properties) == "table" then return given end
  local properties, required = json.object(), json.keys(given)
  for name, kind in pairs(given) do
    if type(kind) ~= "table" and not TYPES[kind] then
      fail("%s: the type of '%s' is no JSON type%s", caller, name, options.suggest(kind, TYPES))
    end
    properties[name] = type(kind) == "table" and kind or { type = kind }
  end
  return json.object({ type = "object", properties = properties, required = required }, { "type" })
end

---Fills in what a tool leaves to its Python function, which takes the arguments by name.
---@param tool table
local function from_python(tool)
  local given = tool.run --[[@as string|qhost.PythonFunction]]
  local f = type(given) == "string" and python.func(given, PYTHON) or given --[[@as qhost.PythonFunction]]
  for name, value in pairs(f:sibling "qhost.tools:describe"(f.target, tool.parameters ~= nil)) do
    tool[name] = tool[name] or value
  end
  function tool.run(arguments)
    local call = f:start(python.kwargs(arguments))
    local result = call:result()
    return call.payload:match "^%-?%d+$" or result -- an integer keeps its digits, where Lua would write 1e+18
  end
end

---@class qhost.Toolbox
---@field list table[] as templates take them
---@field schemas table<string, table> each tool's parameters
---@field package functions table<string, function>
---@field package is_python table<string, boolean>
---@field package has_failed table<string, true>
local Toolbox = {}
Toolbox.__index = Toolbox

---@param given (qhost.Tool|qhost.PythonFunction|string)[]
---@return qhost.Toolbox
function tools.new(given)
  if #given == 0 then fail "q.agent: 'tools' must be a list of one or more" end
  local list, functions, is_python = {}, {}, {}
  for index, each in ipairs(given) do
    local caller = ("q.agent: tool %d"):format(index)
    local tool =
      options.check(caller, (type(each) ~= "table" or each.sibling) and { run = each } or each, TOOL)
    if type(tool.run) == "table" and not tool.run.sibling then
      error(caller .. ": 'run' must be a function", 0)
    end
    local runs_python = type(tool.run) ~= "function"
    if runs_python then from_python(tool) end
    if not (tool.name or ""):find "^[%w_.-]+$" then
      error(caller .. " needs a 'name' of letters, digits and _ . -", 0)
    end
    if functions[tool.name] then fail("q.agent: two tools are named '%s'", tool.name) end
    local described = { name = tool.name, description = tool.description or "" }
    described.parameters = schema_of(caller, tool.parameters or {})
    described = json.object(described, { "name", "description" })
    list[index] = json.object({ type = "function", ["function"] = described }, { "type" })
    functions[tool.name], is_python[tool.name] = tool.run, runs_python
  end
  return setmetatable({
    list = list,
    schemas = reply.schemas(list),
    functions = functions,
    is_python = is_python,
    has_failed = {},
  }, Toolbox)
end

---What an argument must be, if `value` isn't that.
---@param value any
---@param schema any
---@return string?
local function expectation(value, schema)
  if type(schema) ~= "table" then return nil end
  local kinds, fits = {}, false
  for _, kind in ipairs(json.keys(TYPES)) do
    if reply.admits(schema, kind) then
      kinds[#kinds + 1], fits = kind, fits or TYPES[kind](value)
    end
  end
  if #kinds > 0 and not fits then return "of type " .. table.concat(kinds, " or ") end
  for _, choice in ipairs(schema.enum or { value }) do
    if json.encode(choice) == json.encode(value) then return nil end
  end
  return "one of " .. json.encode(schema.enum)
end

---@param self qhost.Toolbox
---@param call qhost.ToolCall
---@return string? fault
local function check(self, call)
  if call.fault then return "the tool call is malformed: " .. call.fault end
  local schema, arguments = self.schemas[call.name], assert(call.arguments)
  if not schema then
    return ("there is no tool '%s'; the tools are %s"):format(
      call.name,
      table.concat(json.keys(self.schemas), ", ")
    )
  end
  for _, name in ipairs(schema.required or {}) do
    if arguments[name] == nil then return ("%s needs the argument '%s'"):format(call.name, name) end
  end
  for _, name in ipairs(schema.properties and json.keys(arguments) or {}) do
    if not (schema.properties[name] or schema.additionalProperties) then
      return ("%s has no argument '%s'"):format(call.name, name)
    end
    local value = arguments[name]
    if type(value) == "string" and json.literal(arguments, name) then -- the digits of a large integer
      if not self.is_python[call.name] then
        return ("the argument '%s' is an integer beyond 2^53, which this tool can't hold"):format(name)
      end
      value = tonumber(value)
    end
    local expected = expectation(value, schema.properties[name])
    if expected then return ("the argument '%s' must be %s"):format(name, expected) end
  end
  return nil
end

---@param run function
---@return string
local function result_of(run, ...)
  local result, failure = run(...)
  if result == nil and failure ~= nil then error(failure, 0) end
  if type(result) == "number" and not is_finite(result) then return tostring(result) end -- JSON would say null
  return type(result) == "string" and result or json.encode(result)
end

---An error as the model sees it, with no traceback and no path, which would differ between machines.
---@param failure string
---@return string
local function without_frames(failure)
  local cause = failure:gsub("\n[^\n]*%(most recent call first%):.*", "") -- where it hung or crashed
  cause = cause:match "Traceback %(most recent call last%):.-\n(%S.*)"
    or cause:gsub("^%S-%.lua:%d+: ", ""):gsub("^%S-%.py:[%w_.]+: ", "")
  return trim(cause)
end

---@param call qhost.ToolCall
---@param problem any
---@param episode qhost.Sequence
---@return string observation
---@return boolean has_failed
function Toolbox:call(call, problem, episode)
  local fault = check(self, call)
  if fault then return "Error: " .. fault, true end
  local ok, result = pcall(result_of, self.functions[call.name], call.arguments, problem, episode)
  if ok then return result, false end
  if result == "interrupted" then error(result, 0) end
  if not self.has_failed[call.name] then
    progress.sayf(
      "the tool '%s' failed; the model is told, and later failures are only counted: %s",
      call.name,
      result
    )
    self.has_failed[call.name] = true
  end
  return "Error: " .. without_frames(tostring(result)), true
end

return tools
