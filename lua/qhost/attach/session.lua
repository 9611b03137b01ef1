-- Evaluates attached code as a transaction: an input either changes the run and is journalled, or leaves no trace.
--
-- A variable that typed code creates belongs to the session. Once a journalled change uses it, it is "adopted":
-- its definition goes into the journal too, and later assignments to it count as changes.
local fail = require "qhost.fail"
local inspect = require "qhost.inspect"
local kept_objects = require("qhost.run").kept_objects
local output = require "qhost.repl.output"
local random = require "qhost.random"
local rules = require "qhost.attach.rules"
local scope = require "qhost.attach.scope"
local snapshot = require "qhost.attach.snapshot"
local system = require "qhost.native.system"
local tables = require "qhost.tables"
local typed = require "qhost.repl.typed"

local session = {}

local SHOWN_CHANGES = 8

---@class qhost.Session
---@field context qhost.RunContext
---@field scope qhost.Scope
---@field overlays table<table, table<string, any>> methods that classes have only while attached code runs
---@field history table<string, string[]> the inputs that built each of the session's variables
---@field adopted table<string, true> the session's variables that a change has used
---@field inputs integer
local Session = {}
Session.__index = Session

---@param context qhost.RunContext
---@param offered table<string, any> names for typed code
---@return qhost.Session
function session.new(context, offered)
  local self = { context = context, scope = scope.new(offered) }
  self.overlays = rules.overlays(context, { save = offered.checkpoint, stop = offered.stop })
  self.history, self.adopted, self.inputs = {}, {}, 0
  return setmetatable(self, Session)
end

---The chunk name of the input that makes, or would make, this entry of the journal.
---@param id integer
---@return string
function session.chunk_name(id) return ("=(attach %d)"):format(id) end

---Exchanges the objects' fields with the overlays', so that a second call undoes the first.
---@param overlays table<table, table<string, any>>
local function swap(overlays)
  for object, fields in pairs(overlays) do
    for name, value in pairs(fields) do
      fields[name] = rawget(object, name) or false
      rawset(object, name, value or nil)
    end
  end
end

---Replacements for the functions that would write to the run's terminal, wait for its keyboard or end it.
---@param write fun(text: string)
---@return table<table, table<string, function>>
local function standard_overlays(write)
  local print, io_write = output.printers(write)
  return {
    [_G] = { print = print },
    [io] = {
      write = io_write,
      read = function() fail "io.read would wait for the run's own keyboard" end,
    },
    [os] = { exit = rules.refuse_exit },
  }
end

---@return qhost.StateCopy
function Session:snapshot()
  local cells, own, offered = {}, self.scope.own, self.scope.offered
  for _, name in ipairs { "cfg", "policy", "q" } do
    cells[name] = { get = function() return offered[name] end, set = error }
  end
  for name, cell in pairs(self.scope.locals) do
    cells[name] = cell
  end
  for name in pairs(self.adopted) do
    cells[name] = { get = function() return own[name] end, set = function(value) own[name] = value end }
  end
  return snapshot.take(cells, kept_objects(self.context.run), { self.context.run, _G })
end

---Runs `body` with the overlays and with its own random state, and finds what it changed.
---@param body function
---@param write fun(text: string)
---@param call fun(body: function): boolean, any as pcall
---@return boolean ok
---@return any raised
---@return qhost.Change[] changes already made
---@return qhost.StateCopy before
function Session:isolate(body, write, call)
  self.inputs, self.scope.assigned = self.inputs + 1, {}
  local before, standard, compiles = self:snapshot(), standard_overlays(write), jit.status()
  for _, sampler in ipairs(before.samplers) do
    sampler.seed = random.new("attach", sampler.seed, sampler.calls, self.inputs):integer(0, 2 ^ 31)
  end
  local random_state = system.random_state()
  math.randomseed(self.inputs)
  swap(standard)
  swap(self.overlays)
  jit.off() -- a compiled loop can't be interrupted
  jit.flush()
  local ok, raised = call(body)
  if compiles then jit.on() end
  swap(self.overlays)
  swap(standard)
  system.set_random_state(random_state)
  local changes = {}
  for _, change in ipairs(before:changes()) do
    if change.category == "rng" then
      change.set(change.old)
    elseif not snapshot.is_private(change.category, change.key) then
      changes[#changes + 1] = change
    end
  end
  return ok, raised, changes, before
end

---@param source string
---@param chunk_name string
---@return function chunk
---@return boolean is_expression
function Session:compile(source, chunk_name)
  local chunk, is_expression = typed.compile(source, chunk_name)
  return setfenv(chunk, self.scope.environment), is_expression
end

---Appends the chunks that define the session's variables in `source`, and adopts those variables.
---@param source string
---@param code string[]
function Session:adopt(source, code)
  for name in source:gmatch "[%a_][%w_]*" do
    if self.scope.own[name] ~= nil and not self.adopted[name] then
      local literal = snapshot.literal(self.scope.own[name], self:snapshot().seen)
      self.adopted[name] = true
      if literal then table.insert(code, ("local %s = %s"):format(name, literal)) end
      for _, earlier in ipairs(not literal and self.history[name] or {}) do
        self:adopt(earlier, code)
        if earlier ~= source and earlier ~= code[#code] then table.insert(code, earlier) end
      end
    end
  end
end

---Plain values are journalled as they came out, so `cfg.lr = cfg.lr / 2` can't be applied twice. For anything
---else, such as a function, the input itself is run again.
---@param source string
---@param changes qhost.Change[]
---@param before qhost.StateCopy
---@return { typed: string, changed: string[], code: string[], undo: string[] }
function Session:record(source, changes, before)
  local record, assignments, is_plain = { typed = source, changed = {}, code = {}, undo = {} }, {}, true
  for i, change in ipairs(changes) do
    local new = change.is_assignable and snapshot.literal(change.new, before.seen)
    local old = change.is_assignable and type(change.old) ~= "table" and snapshot.literal(change.old, {})
    assignments[#assignments + 1] = new and change.path .. " = " .. new or nil
    record.undo[#record.undo + 1] = old and change.path .. " = " .. old or nil
    is_plain = is_plain and new ~= nil and new ~= false
    local shown = type(change.new) == "function" and "a new function" or inspect.format(change.new)
    record.changed[i] = i <= SHOWN_CHANGES and change.path .. " = " .. shown or nil
  end
  if #changes > SHOWN_CHANGES then
    table.insert(record.changed, ("%d more"):format(#changes - SHOWN_CHANGES))
  end
  if not is_plain then
    self:adopt(source, record.code)
    table.insert(record.code, source)
  end
  record.code[#record.code + 1] = #assignments > 0 and table.concat(assignments, "\n") or nil
  return record
end

---Records the inputs that define the session's variables, in case a later change adopts them.
---@param source string
---@param assigns_field boolean
function Session:remember(source, assigns_field)
  for name in pairs(self.scope.own) do
    local is_extended = assigns_field and self.history[name] and source:find("%f[%w_]" .. name .. "%f[^%w_]")
    if self.scope.assigned[name] then
      self.history[name] = { source }
    elseif is_extended then
      table.insert(self.history[name], source)
    end
  end
end

---@param changes qhost.Change[]
---@return string[] paths
local function put_back_data(changes)
  local data, paths = {}, {}
  for _, change in ipairs(changes) do
    if change.category == "data" then
      data[#data + 1], paths[#paths + 1] = change, #paths < SHOWN_CHANGES and change.path or nil
    end
  end
  snapshot.apply(data, "old")
  return paths
end

---@class qhost.attach.Request
---@field source string
---@field id integer of the journal's entry, should it make one
---@field write fun(text: string)
---@field call fun(body: function): boolean, any as pcall
---@field commit fun(record: table, changes: qhost.Change[]) the changes are put back if it fails

---Whether the latest input assigned to a variable that the run reads.
---@return boolean
function Session:assigned_variable()
  for name in pairs(self.scope.assigned) do
    if self.adopted[name] or (self.scope.locals[name] and self.scope.own[name] == nil) then return true end
  end
  return false
end

---@param request qhost.attach.Request
---@param changes qhost.Change[]
---@param before qhost.StateCopy
function Session:commit(request, changes, before)
  local function check() rules.check(changes, self.context) end
  local ok, raised, effects = self:isolate(check, request.write, request.call) -- it may call a typed schedule
  put_back_data(effects)
  if not ok then error(raised, 0) end
  request.commit(self:record(request.source, changes, before), changes)
end

---After a read-only input, points out what may have been meant as a change, such as a misspelt function.
---@param put_back string[]
---@param write fun(text: string)
function Session:explain_no_change(put_back, write)
  if #put_back > 0 then
    write(("(put back %s: only an assignment changes the run)\n"):format(table.concat(put_back, ", ")))
  end
  for _, name in ipairs(tables.sorted_keys(self.scope.assigned)) do
    if type(self.scope.own[name]) == "function" then
      write(("(%s is this session's own: the recipe has no such function)\n"):format(name))
    end
  end
end

---If the input fails, undoes its changes and raises its error.
---@param request qhost.attach.Request
function Session:evaluate(request)
  local chunk, is_expression = self:compile(request.source, session.chunk_name(request.id))
  local function show() request.write(output.results(chunk())) end
  local ok, raised, changes, before = self:isolate(show, request.write, request.call)
  local assigns = rules.assigns_field(request.source, is_expression) or self:assigned_variable()
  if ok then self:remember(request.source, assigns) end
  if not assigns then
    local put_back = put_back_data(changes)
    if ok then self:explain_no_change(put_back, request.write) end
  elseif ok and #changes > 0 then
    ok, raised = pcall(self.commit, self, request, changes, before)
  end
  if assigns and not ok then snapshot.apply(changes, "old") end
  if not ok then error(raised, 0) end
end

---Runs a journal entry's code, with no output. If it fails, undoes its changes and raises its error.
---@param entry qhost.JournalEntry
---@return qhost.Change[]
function Session:replay(entry)
  for _, change in ipairs(entry.changed) do
    -- Assigning to a local that a newer recipe lacks would only make a variable of the session's.
    local name = tostring(change):match "^([%w_]+) = "
    if name and not self.scope.locals[name] and not self.adopted[name] then
      fail("the recipe no longer has '%s'", name)
    end
  end
  local ok, raised, changes = self:isolate(function()
    for _, source in ipairs(entry.code) do
      self:compile(source, session.chunk_name(entry.id))()
    end
  end, function() end, pcall)
  if not ok then
    snapshot.apply(changes, "old")
    error(raised, 0)
  end
  for name in pairs(self.scope.assigned) do
    self.adopted[name] = self.scope.own[name] ~= nil or nil
  end
  return changes
end

return session
