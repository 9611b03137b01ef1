-- Strict globals: only typed code, in the REPL or after -e, may make one. Typed code also sees the library as q.
local hints = require "qhost.hints"
local options = require "qhost.options"
local tables = require "qhost.tables"

local globals = {}

---The chunk names of typed code.
globals.REPL, globals.COMMAND_LINE = "=(repl)", "=(command line)"

local SEARCHED_LEVELS = 50

---@type table<any, true>
local declared = {} -- so that a global may hold nil

---@type table<string, any>
local offered = {}

---@param name any
---@param value any
local function declare(name, value)
  declared[name] = true
  rawset(_G, name, value)
end

---Calls `visit` with each local of the function at `level`, which counts from the caller.
---@param level integer
---@param visit fun(name: string, value: any)
local function each_local(level, visit)
  for index = 1, math.huge do
    local name, value = debug.getlocal(level + 1, index)
    if not name then return end
    if not name:find "^%(" then visit(name, value) end -- the others are the compiler's
  end
end

---The globals, and the locals on the stack in the file that `source` names.
---@param source string
---@return table<any, any>
local function names_in_reach(source)
  local names = tables.merge(_G)
  for level = 2, SEARCHED_LEVELS do
    local frame = debug.getinfo(level, "S")
    if not frame then break end
    if frame.source == source then each_local(level, function(name) names[name] = true end) end
  end
  return names
end

---@param source string
---@return boolean
local function is_typed(source) return source == globals.REPL or source == globals.COMMAND_LINE end

local Strict = {}

function Strict.__index(_, name)
  if declared[name] then return nil end
  local source = debug.getinfo(2, "S").source
  if name == "q" and is_typed(source) then return require "qhost" end
  if offered[name] and is_typed(source) then return offered[name] end
  local suggestion = hints.for_name(name) or options.suggest(name, names_in_reach(source))
  error(("unknown global '%s'%s"):format(tostring(name), suggestion), 2)
end

function Strict.__newindex(_, name, value)
  local caller = debug.getinfo(2, "S")
  if not (is_typed(caller.source) or declared[name] or caller.what == "C") then
    local suggestion = options.suggest(name, names_in_reach(caller.source))
    error(
      ("assignment to unknown global '%s'%s; declare it with 'local'"):format(tostring(name), suggestion),
      2
    )
  end
  declare(name, value)
end

function globals.make_strict() setmetatable(_G, Strict) end

---Adds names that only typed code can read.
---@param names table<string, any>
function globals.offer(names) offered = tables.merge(offered, names) end

---All that typed code can name.
---@return table<string, any>
function globals.all() return tables.merge({ q = require "qhost" }, offered, _G) end

---@type table<string, { value: any }>
local shadowed = {} -- the globals that a recipe's locals replaced

---Removes the globals that were a recipe's locals.
function globals.drop_recipe_locals()
  for name, before in pairs(shadowed) do
    declared[name], shadowed[name] = nil, nil
    rawset(_G, name, before.value)
  end
end

---@param name string
---@param value any
local function declare_for_recipe(name, value)
  shadowed[name] = shadowed[name] or { value = not declared[name] and rawget(_G, name) or nil }
  declare(name, value)
end

---The scope that takes the place of the globals, by the environment of the code that `qhost attach` runs.
---@type table<table, qhost.Scope>
globals.scopes = setmetatable({}, { __mode = "kv" })

---Turns the top-level locals of the running chunk with this name into globals.
---@param chunk_name string
function globals.keep_locals(chunk_name)
  for level = 2, SEARCHED_LEVELS do
    local frame = debug.getinfo(level, "Sf")
    if not frame then break end
    if frame.what == "main" and frame.source == chunk_name then
      local scope = globals.scopes[getfenv(frame.func)]
      local in_scope = scope and function(name, value) scope:declare(name, value) end
      each_local(level, in_scope or is_typed(chunk_name) and declare or declare_for_recipe)
      break
    end
  end
end

---Compiles `source`, which is valid, so that its top-level locals become globals when it ends.
---@param source string
---@param chunk_name string
---@return function? chunk nil if the source ends with a return, which nothing may follow
function globals.compile_keeping_locals(source, chunk_name)
  local ending = ('\ndo require("qhost.script.globals").keep_locals(%q) end'):format(chunk_name)
  return loadstring(source .. ending, chunk_name) and hints.compile(source .. ending, chunk_name)
end

return globals
