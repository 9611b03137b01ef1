-- `qhost attach`: the REPL's keyboard and screen. The run itself evaluates what is typed.
local channel = require "qhost.attach.channel"
local clock = require("qhost.native.system").clock
local fail = require "qhost.fail"
local files = require "qhost.files"
local input = require "qhost.repl.input"
local inspect = require "qhost.inspect"
local interrupt = require "qhost.native.interrupt"
local progress = require "qhost.progress"
local socket = require "qhost.native.socket"

local client = {}

local TICK, REPLY_SECONDS = 0.05, 2 -- seconds

---@class qhost.AttachClient
---@field folder string
---@field channel qhost.Channel
---@field names table<string, string[]> what the run last said may follow each path
---@field state? string "paused" or "running", once the latest input is done
---@field is_paused? boolean
---@field has_failed? boolean
local Client = {}
Client.__index = Client

function Client:connect() self.channel = channel.new(socket.connect(self.folder, channel.SOCKET)) end

function Client:leave()
  self.channel:send("leave", "")
  self.channel.socket:close()
end

---Acts on the run's messages until `is_done` or the time is up.
---@param is_done fun(): any
---@param seconds number
---@return boolean is_done
function Client:listen(is_done, seconds)
  local deadline = clock() + seconds
  repeat
    socket.wait({ self.channel.socket }, TICK)
    self.channel:exchange()
    for kind, text in self.channel.take, self.channel do
      if kind == "output" then io.stdout:write(inspect.plain(text)) end
      if kind == "error" then progress.say("qhost: " .. text) end
      if kind == "done" then self.state = text end
      if kind == "names" then self:remember_names(text) end
      self.has_failed = self.has_failed or kind == "error"
    end
    io.stdout:flush()
  until is_done() or self.channel.is_broken or clock() > deadline
  return is_done() and true or false
end

---@param text string a path, and then a name on each line
function Client:remember_names(text)
  local names = {}
  for name in text:gmatch "\n([%w_(]+)" do
    names[#names + 1] = name
  end
  self.names[text:match "^[^\n]*"] = names
end

---The completions after `path`. During a long step the run can't answer, so its previous answer is used.
---@param path string
---@return string[]
function Client:names_after(path)
  local known = self.names[path]
  self.channel:send("names", path)
  self:listen(function() return self.names[path] ~= known end, known and REPLY_SECONDS / 4 or REPLY_SECONDS)
  return self.names[path] or {}
end

---@param source string
---@param is_terminal boolean
function Client:evaluate(source, is_terminal)
  local function is_done() return self.state end
  self.state = nil
  self.channel:send("input", source)
  local ok, raised = pcall(function()
    if is_terminal then interrupt.set_action "raise" end
    if not (self:listen(is_done, REPLY_SECONDS) or self.channel.is_broken) then
      if is_terminal then progress.say "waiting for the run; Ctrl-C cancels" end
      self:listen(is_done, math.huge)
    end
    if is_terminal then interrupt.set_action "ignore" end
  end)
  if self.state then self.is_paused = self.state == "paused" end
  if ok then return end
  if raised ~= "interrupted" then error(raised, 0) end
  interrupt.set_action "ignore"
  self:leave() -- which stops or cancels the input
  progress.say "qhost: interrupted"
  self:connect()
end

---@param folder string
---@return integer status on a pipe, 1 if any input failed
function client.run(folder)
  if not files.exists(folder .. "/run.json") then error(folder .. " is not a run's folder", 0) end
  local self = setmetatable({ folder = folder, names = {} }, Client)
  self:connect()
  self.channel:send("names", "")
  local banner = ("Attached to %s. help() says more, and Ctrl-D detaches."):format(inspect.plain(folder))
  local next_source, is_terminal = input.open(banner, function(path) return self:names_after(path) end)
  for source in next_source do
    self:evaluate(source, is_terminal)
    if self.channel.is_broken and not self.state then fail "the run has ended" end
  end
  self:leave()
  if self.is_paused then progress.say "the run stays paused until someone attaches and calls continue()" end
  return self.has_failed and not is_terminal and 1 or 0
end

return client
