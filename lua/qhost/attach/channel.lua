-- Messages between `qhost attach` and a run. Each is "KIND SIZE\n" and that many bytes. Nothing here blocks.
--
--   to the run     input SOURCE, names PATH, leave
--   from the run   output TEXT, error TEXT, done STATE, names PATH NAME ...
local channel = {}

channel.SOCKET = "attach.sock"

local MAX_BYTES = 2 ^ 24 -- in either direction

---@class qhost.Channel
---@field socket qhost.Socket
---@field received string
---@field unsent string
---@field is_broken? boolean the peer is gone or sent garbage; messages already received can still be taken
local Channel = {}
Channel.__index = Channel

---@param socket qhost.Socket
---@return qhost.Channel
function channel.new(socket) return setmetatable({ socket = socket, received = "", unsent = "" }, Channel) end

function Channel:flush()
  local count = self.unsent ~= "" and self.socket:send(self.unsent)
  if count ~= false then self.unsent = count and self.unsent:sub(count + 1) or "" end
end

---@param kind string
---@param text string
function Channel:send(kind, text)
  self.unsent = ("%s%s %d\n"):format(self.unsent, kind, #text) .. text
  self:flush()
end

---Sends what it can, and reads what has come.
function Channel:exchange()
  self:flush()
  repeat
    local bytes = self.socket:receive()
    self.received = self.received .. (bytes or "")
    self.is_broken = self.is_broken or not bytes
  until not bytes or bytes == "" or #self.received > MAX_BYTES
end

---@return string? kind nil unless a whole message has come
---@return string text
function Channel:take()
  local kind, size, start = self.received:match "^(%l+) (%d+)\n()"
  size = tonumber(size)
  if size and size <= #self.received - start + 1 then
    local text = self.received:sub(start, start + size - 1)
    self.received = self.received:sub(start + size)
    return kind, text
  end
  if #self.received > MAX_BYTES or (not size and self.received:find "\n") then self.is_broken = true end
  return nil, ""
end

return channel
