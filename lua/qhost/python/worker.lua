-- One Python process, as lines to and from python/qhost/worker.py. Nothing here blocks.
local fail = require "qhost.fail"
local json = require "qhost.json"
local native = require "qhost.native.python"
local system = require "qhost.native.system"

-- It reads the embedded sources from the socket, and runs the worker's as the module that the others import.
local BOOT = "import json, sys, types; requests = open(3, 'rb'); sources = json.loads(requests.readline()); "
  .. "worker = sys.modules['qhost.worker'] = types.ModuleType('qhost.worker'); "
  .. "exec(compile(sources['qhost.worker'], '<qhost.worker>', 'exec'), vars(worker)); worker.main(requests, sources)"

---@class qhost.python.Worker
---@field process qhost.PythonProcess
---@field calls table<integer, qhost.PythonCall> those that it has been given and hasn't answered
---@field load integer their count
---@field running table<qhost.PythonCall, true> those of them that have started
---@field heard_at number when it last said anything, or was given work while idle
---@field has_answered? boolean
---@field is_retired? boolean one of its threads hangs, so it is given no more
---@field package outbox string[]
---@field package next_out integer
---@field package sent integer bytes of that one
---@field package partial string[] the line that is arriving
local Worker = {}
Worker.__index = Worker

---@return qhost.python.Worker
function Worker.start()
  local interpreter = os.getenv "QHOST_PYTHON" or ""
  if not os.getenv "PYTHONHASHSEED" then system.setenv("PYTHONHASHSEED", "0") end -- so that sets have a fixed order
  local ok, process = pcall(native.start, interpreter ~= "" and interpreter or "python3", BOOT)
  if not ok then fail("%s; install Python 3.9 or later, or name it in QHOST_PYTHON", process) end
  local outbox = { json.encode(native.sources) .. "\n" }
  local self = {
    process = process,
    calls = {},
    running = {},
    load = 0,
    outbox = outbox,
    next_out = 1,
    sent = 0,
    partial = {},
  }
  return setmetatable(self, Worker)
end

---@param call qhost.PythonCall
function Worker:give(call)
  if self.load == 0 then self.heard_at = system.clock() end
  self.calls[call.id], self.load = call, self.load + 1
  self.outbox[#self.outbox + 1] = call.request
  self:flush()
end

---@param call qhost.PythonCall
function Worker:take_back(call)
  self.calls[call.id], self.running[call], self.load = nil, nil, self.load - 1
end

---@return boolean
function Worker:has_unsent() return self.outbox[self.next_out] ~= nil end

---Whether part of a reply has come, so that its call has ended however long ago it began.
---@return boolean
function Worker:is_replying() return self.partial[1] ~= nil end

function Worker:flush()
  while self:has_unsent() do
    local line = self.outbox[self.next_out]
    self.sent = self.sent + self.process:send(line, self.sent)
    if self.sent < #line then return end
    self.outbox[self.next_out], self.next_out, self.sent = "", self.next_out + 1, 0
  end
  if self.next_out > 1 then
    self.outbox, self.next_out = {}, 1
  end
end

---Gives `take` each message that has arrived about a call that is still wanted.
---@param take fun(call: qhost.PythonCall, kind: string, payload: string)
function Worker:receive(take)
  for bytes in self.process.receive, self.process do
    local from = 1
    self.heard_at = system.clock()
    for stop in bytes:gmatch "()\n" do
      local line = table.concat(self.partial) .. bytes:sub(from, stop - 1)
      local id, kind, payload = line:match "^(%d+) (%l+) ?(.*)"
      self.partial, from, self.has_answered = {}, stop + 1, true
      if self.calls[tonumber(id)] then take(self.calls[tonumber(id)], kind, payload) end
    end
    if from <= #bytes then table.insert(self.partial, bytes:sub(from)) end
  end
end

---Where its threads are or were, without the bridge's own frames.
---@return string
function Worker:tracebacks()
  local text = self.process:tracebacks():gsub('  File "<[^\n]*\n', ""):gsub("Extension modules:.*", "")
  return text:find "%S" and "\n" .. text:match ".*%S" or ""
end

return Worker
