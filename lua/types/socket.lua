---@meta qhost.native.socket
local socket = {}

---A Unix socket between two processes of one user. It never blocks.
---@class qhost.Socket
local Socket = {}

---@return qhost.Socket? connection nil if none is waiting
function Socket:accept() end

---@param bytes string
---@return integer? count how many were sent; nil if the peer is gone
function Socket:send(bytes) end

---@return string? bytes those that have arrived; nil if the peer is gone
function Socket:receive() end

---As pcall, but `body` is interrupted once the peer sends something or goes. Compiled code doesn't notice.
---@param body function
---@return boolean ok
---@return any raised
function Socket:call(body) end

---A listener also removes its file.
function Socket:close() end

---@param folder string
---@param name string
---@return qhost.Socket listener
function socket.listen(folder, name) end

---@param folder string
---@param name string
---@return qhost.Socket
function socket.connect(folder, name) end

---Waits until one of the sockets has something to read, a signal comes, or the time is up.
---@param sockets qhost.Socket[]
---@param seconds number
function socket.wait(sockets, seconds) end

return socket
