-- Many HTTP requests at once. They go on in the background while Lua or the model computes; retries and
-- callbacks happen while Lua waits. Redirects are never followed, and loopback never goes through a proxy.
--
--   local client = http.client { max_in_flight = 16 }
--   for i, response in ipairs(client:send_all { { url = url, json = { text = "a" }, retries = 2 } }) do
--     print(response.failure or response.body)
--   end
local clock = require("qhost.native.system").clock
local fail = require "qhost.fail"
local json = require "qhost.json"
local native = require "qhost.native.http_pool"
local options = require "qhost.options"
local truncate = require("qhost.text").truncate

local http = {}

local WAIT_SLICE = 0.1 -- seconds in one native call, and so the longest that Ctrl-C waits
local FIRST_PAUSE, LONGEST_PAUSE = 0.25, 30
local EXCERPT_BYTES = 400

---@class qhost.http.Request
---@field url string
---@field method? string by default POST with a body, and GET without
---@field body? string
---@field json? any a body to encode
---@field file? string the path of a body
---@field download? string a file for the reply's body; what it already holds is taken as the start of that
---@field content_type? string
---@field token? string a bearer token
---@field timeout? number seconds for each attempt, from when it is sent
---@field stall_timeout? integer seconds that the server may stay silent
---@field retries? integer further attempts after a transient failure
---@field max_reply_bytes? integer
---@field delay? number seconds before the first attempt
---@field queue? string requests with a name wait their turn apart from the server's others

---@class qhost.http.Response
---@field status integer 0 if there was no answer
---@field body string
---@field headers table<string, string> by lower-case name
---@field redirect? string where it points, as an absolute URL
---@field cause? string why there was no answer
---@field failure? string unless the status is 2xx: what went wrong, safe to print, with no token in it
---@field is_transient boolean whether the same request may succeed later
---@field timed_out boolean
---@field retry_after number the seconds that the server asked for, or 0

local REQUEST = {
  url = { type = "string", required = true },
  method = { type = "string", choices = { "GET", "HEAD", "POST", "PUT", "DELETE" } },
  body = { type = "string" },
  json = { type = "table|string|number|boolean" },
  file = { type = "string" },
  download = { type = "string" },
  stall_timeout = { type = "integer", default = 0, min = 0, max = 1e6 },
  content_type = { type = "string" },
  token = { type = "string" },
  timeout = { type = "number", default = 60, min = 0.001, max = 1e6 },
  retries = { type = "integer", default = 0, min = 0 },
  max_reply_bytes = { type = "integer", default = 2 ^ 24, min = 0 },
  delay = { type = "number", default = 0, min = 0 },
  queue = { type = "string", default = "" },
}

---An address as messages may show it: with no password, and no query, which may hold a key.
---@param url string
---@return string
function http.display(url) return (url:gsub("[?#].*", ""):gsub("//[^/]*@", "//"):gsub("%c", "?")) end

---A server's words as one short line that is safe to print.
---@param text string
---@param token? string
---@return string
function http.excerpt(text, token)
  if token and token ~= "" then text = text:gsub(token:gsub("%p", "%%%0"), "***") end
  if #text > EXCERPT_BYTES then text = truncate(text, EXCERPT_BYTES) .. "..." end
  return (text:gsub("\194[\128-\159]", " "):gsub("[%c ]+", " "):gsub("^ ", ""):gsub(" $", ""))
end

---Seconds to wait after a request has failed `failures` times. It doubles each time.
---@param failures integer
---@param response? qhost.http.Response
---@return number
function http.pause(failures, response)
  return math.min(
    math.max(FIRST_PAUSE * 2 ^ (failures - 1), response and response.retry_after or 0),
    LONGEST_PAUSE
  )
end

---@param request table
---@param reply qhost.HttpPool.Reply
---@return qhost.http.Response
local function to_response(request, reply)
  local status, outcome = reply.status, reply.outcome
  local is_lost = outcome == "broke off" or outcome == "timed out"
  local response = {
    status = status,
    body = outcome == "answered" and reply.body or "",
    is_transient = is_lost or status == 408 or status == 429 or (status >= 500 and status ~= 501),
    timed_out = outcome == "timed out",
    retry_after = reply.retry_after,
    redirect = reply.redirect,
    headers = {},
  }
  for name, value in reply.headers:gmatch "\n([^:\n]+):[ \t]*([^\r\n]*)" do
    response.headers[name:lower()] = value
  end
  if status >= 200 and status < 300 then return response end
  local cause = http.excerpt(reply.body, request.token)
  if status == 0 then response.cause = cause end
  if status >= 300 and status < 400 then cause = "a redirect, which is not followed" end
  if status > 0 then cause = ("HTTP status %d%s%s"):format(status, cause == "" and "" or ": ", cause) end
  response.failure = ("%s %s: %s"):format(request.method, http.display(request.url), cause)
  return response
end

---@class qhost.http.Client
---@field package pool qhost.HttpPool
---@field package calls table<integer, table> those that haven't ended, by id
---@field package lanes table<string, integer> by server and queue
---@field package lane_count integer
---@field package last_id integer
local Client = {}
Client.__index = Client

---@param settings? { max_in_flight: integer? } for each server. The other requests wait their turn.
---@return qhost.http.Client
function http.client(settings)
  settings = options.check("http.client", settings, { max_in_flight = { type = "integer", default = 64 } })
  local pool = native.open(settings.max_in_flight)
  return setmetatable({ pool = pool, calls = {}, lanes = {}, lane_count = 0, last_id = 0 }, Client)
end

---@package
---@param call table
---@return integer
function Client:lane_of(call)
  local name = (call.url:lower():match "^[^/]*//[^/?#]*" or "") .. "/" .. call.queue
  if not self.lanes[name] then
    self.lanes[name], self.lane_count = self.lane_count, self.lane_count + 1
  end
  return self.lanes[name]
end

---Sends a request, and returns at once. A later `wait` calls `on_end`.
---@param request qhost.http.Request
---@param on_end fun(response: qhost.http.Response)
---@return integer id for `cancel`
function Client:start(request, on_end)
  local call = options.check("an HTTP request", request, REQUEST)
  if (call.body and 1 or 0) + (call.json ~= nil and 1 or 0) + (call.file and 1 or 0) > 1 then
    fail "an HTTP request takes only one of body, json and file"
  end
  if call.json ~= nil then
    call.body, call.json = json.encode(call.json), nil
    call.content_type = call.content_type or "application/json"
  end
  call.method = call.method or ((call.body or call.file) and "POST" or "GET")
  self.last_id = self.last_id + 1
  call.id, call.lane, call.failures, call.on_end = self.last_id, self:lane_of(call), 0, on_end
  self.pool:start(call)
  self.calls[call.id] = call
  return call.id
end

---Drops a request and its connection. Its `on_end` is never called.
---@param id integer
function Client:cancel(id)
  if self.calls[id] then self.pool:cancel(id) end
  self.calls[id] = nil
end

---@package
---@param reply qhost.HttpPool.Reply
function Client:receive(reply)
  local call = self.calls[reply.id]
  if not call then return end
  local response = to_response(call, reply)
  if response.is_transient and call.failures < call.retries then
    call.failures = call.failures + 1
    call.delay = http.pause(call.failures, response)
    return self.pool:start(call)
  end
  self.calls[call.id] = nil
  call.on_end(response)
end

---Handles the replies that have come, without waiting.
function Client:poll()
  for reply in function() return self.pool:next(0) end do
    self:receive(reply)
  end
end

---Handles replies until `is_done()`, or until no request is left.
---@param is_done? fun(): any
---@param seconds? number at most
function Client:wait(is_done, seconds)
  local deadline = clock() + (seconds or math.huge)
  while not (is_done and is_done()) and next(self.calls) and clock() < deadline do
    local reply = self.pool:next(math.max(math.min(deadline - clock(), WAIT_SLICE), 0))
    if reply then self:receive(reply) end
  end
end
jit.off(Client.wait) -- Ctrl-C's hook runs only in the interpreter

---Sends the requests together, and waits for them all. A failure is in its response, and is not raised.
---@param requests qhost.http.Request[]
---@return qhost.http.Response[] responses in the requests' order
function Client:send_all(requests)
  local responses, ids, left = {}, {}, #requests
  local ok, failure = pcall(function()
    for i, request in ipairs(requests) do
      ids[i] = self:start(request, function(response)
        responses[i], left = response, left - 1
      end)
    end
    self:wait(function() return left == 0 end)
  end)
  if ok then return responses end
  for _, id in ipairs(ids) do
    self:cancel(id)
  end
  error(failure, 0)
end

---@param request qhost.http.Request
---@return qhost.http.Response
function Client:send(request) return self:send_all({ request })[1] end

---Drops the requests that are left.
function Client:close()
  self.calls = {}
  self.pool:close()
end

return http
