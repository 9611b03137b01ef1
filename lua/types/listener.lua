---@meta qhost.native.listener
local listener = {}

---host/io/listener.h describes the events and the methods.
---@class qhost.RequestEvent
---@field kind "head"|"data"|"end"|"gone"
---@field request integer
---@field bytes string

---@class qhost.Listener
local Listener = {}

---@param seconds number
---@return qhost.RequestEvent[]
---@return boolean had_work
function Listener:poll(seconds) end

---@param request integer
function Listener:read_body(request) end

---@param request integer
---@param status integer
---@param headers table<string, string?>
---@param body? string nil when it follows through `write`
function Listener:respond(request, status, headers, body) end

---@param request integer
---@param bytes string
---@param is_last? boolean
function Listener:write(request, bytes, is_last) end

---@param request integer
---@return integer bytes
function Listener:backlog(request) end

---@param request integer
function Listener:hang_up(request) end

function Listener:close() end

---@param host string
---@param options { port: integer, loopback_only: boolean, connections: integer, idle_seconds: integer }
---@return qhost.Listener
---@return integer port
function listener.open(host, options) end

---Compares in constant time.
---@param a string
---@param b string
---@return boolean
function listener.secrets_match(a, b) end

---The absolute path without links, or nil if there is no such file.
---@param path string
---@return string?
function listener.real_path(path) end

---Makes a new folder that only this user can open.
---@param prefix string the start of its path
---@return string path
function listener.make_private_folder(prefix) end

return listener
