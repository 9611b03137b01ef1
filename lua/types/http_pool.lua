---@meta qhost.native.http_pool
local http_pool = {}

---@class qhost.HttpPool.Reply
---@field id integer
---@field outcome "answered"|"broke off"|"timed out"|"too large"|"unsendable"
---@field status integer 0 unless it was answered
---@field retry_after number seconds, or 0
---@field body string or why there was no answer
---@field headers string as they came
---@field redirect? string an absolute URL

---@class qhost.HttpPool
local HttpPool = {}

---@param call table a checked qhost.http.Request, with the `id`, `lane` and `delay` of host/io/http_pool.h
function HttpPool:start(call) end

---A call that has already ended still gives its reply.
---@param id integer
function HttpPool:cancel(id) end

---@param seconds number how long to wait for one
---@return qhost.HttpPool.Reply?
function HttpPool:next(seconds) end

function HttpPool:close() end

---@param lane_limit integer calls in flight in each lane
---@return qhost.HttpPool
function http_pool.open(lane_limit) end

return http_pool
