-- The run's end of the socket. An idle, stalled or dead client doesn't hold the run.
local channel = require "qhost.attach.channel"
local clock = require("qhost.native.system").clock
local interrupt = require "qhost.native.interrupt"
local progress = require "qhost.progress"
local socket = require "qhost.native.socket"

local server = {}

local MAX_CLIENTS = 16
local MAX_OUTPUT = 2 ^ 22 -- bytes at a time
local READ_SECONDS = 1 -- for a client to read them
local LINGER, MAX_LINGER = 0.1, 2 -- seconds to wait for a piped script's next line, and for all of them
local TICK = 0.05

---@class qhost.Server
---@field listener qhost.Socket
---@field clients qhost.Channel[]
---@field pause? { by?: qhost.Channel } a pause ends if its client dies, but not if it detaches
local Server = {}
Server.__index = Server

---@param folder string
---@return qhost.Server? server nil, after a warning, if the socket can't be made
function server.open(folder)
  local ok, listener = pcall(socket.listen, folder, channel.SOCKET)
  if ok then return setmetatable({ listener = listener, clients = {} }, Server) end
  progress.sayf("%s, so qhost attach won't work for this run", listener)
  return nil
end

---Waits a little for a client that is behind. One that has stalled misses output until it has caught up.
---@param client qhost.Channel
---@param text string
function server.write(client, text)
  client:flush()
  if text == "" or client.unsent ~= "" then return end
  client:send("output", #text <= MAX_OUTPUT and text or text:sub(1, MAX_OUTPUT) .. "...\n")
  local deadline = clock() + READ_SECONDS
  while client.unsent ~= "" and clock() < deadline do
    socket.wait({}, TICK / 10)
    client:flush()
  end
  if client.unsent ~= "" then client:send("output", "\n(output may be missing here)\n") end
end

---@param text string
function Server:announce(text)
  for _, client in ipairs(self.clients) do
    server.write(client, text)
  end
end

---@alias qhost.Answer fun(client: qhost.Channel, kind: string, text: string)

---@param client qhost.Channel
---@param answer qhost.Answer
---@return boolean has_asked
function Server:answer_client(client, answer)
  local has_asked = false
  client:exchange()
  for kind, text in client.take, client do
    if kind == "leave" and self.pause and self.pause.by == client then self.pause.by = nil end
    -- An input was cancelled if its client has gone since.
    if kind ~= "leave" and not client.is_broken and client.received:sub(1, 5) ~= "leave" then
      has_asked = true
      answer(client, kind, text)
    end
  end
  return has_asked
end

---Accepts, answers and drops clients, without waiting.
---@param answer qhost.Answer
---@return boolean was_asked
function Server:poll(answer)
  for connection in self.listener.accept, self.listener do
    table.insert(self.clients, channel.new(connection))
    if #self.clients > MAX_CLIENTS then table.remove(self.clients).socket:close() end
  end
  local staying, was_asked = {}, false
  for _, client in ipairs(self.clients) do
    was_asked = self:answer_client(client, answer) or was_asked
    staying[#staying + 1] = not client.is_broken and client or nil
    if client.is_broken then client.socket:close() end
    if client.is_broken and self.pause and self.pause.by == client then
      self.pause = nil
      progress.say "attach: going on, since the client that paused the run has died"
    end
  end
  self.clients = staying
  return was_asked
end

---Answers what has been asked, and returns when the run should go on.
---@param answer qhost.Answer
function Server:serve(answer)
  local leave_at, at_the_latest = 0, clock() + MAX_LINGER
  while true do
    if self:poll(answer) then leave_at = math.min(clock() + LINGER, at_the_latest) end
    if interrupt.pending_stop() or not (self.pause or clock() < leave_at) then return end
    local sockets = { self.listener }
    for i, client in ipairs(self.clients) do
      sockets[i + 1] = client.socket
    end
    socket.wait(sockets, TICK)
  end
end

function Server:close()
  for _, client in ipairs(self.clients) do
    client:flush()
    client.socket:close()
  end
  self.listener:close()
end

return server
