-- One HTTP request and its reply. Its handler is a coroutine, so it reads from top to bottom and waits by yielding.
local json = require "qhost.json"
local progress = require "qhost.progress"

local exchange = {}

local GONE = {} -- raised in a handler whose client has left
local MAX_DISCARDED = 64 * 2 ^ 20 -- bytes of a refused body to drain, so that its sender gets the reply
local MAX_BACKLOG = 2 ^ 16
local LONGEST_MESSAGE = 1000
local ERROR_TYPES = {
  [401] = "authentication_error",
  [403] = "permission_error",
  [404] = "not_found_error",
  [500] = "server_error",
  [503] = "overloaded_error",
}

---@class qhost.Refusal
---@field status integer
---@field message string

---@class qhost.Exchange
---@field method string
---@field path string
---@field headers table<string, string> by lower-case name
---@field error_body? fun(refusal: qhost.Refusal): table the reply's body, for a route with a shape of its own
---@field package listener qhost.Listener
---@field package id integer
---@field package thread thread
---@field package stage "head"|"body"|"read"|"streaming"|"answered"
---@field package parts string[] of the body, not yet taken
---@field package cleanups function[]
---@field package is_gone? boolean
local Exchange = {}
Exchange.__index = Exchange

---Ends the running handler with an error reply.
---@param status integer
---@param message string
function exchange.refuse(status, message) error({ status = status, message = message }, 0) end

---Lets the server go on until something may have changed.
function Exchange:wait()
  coroutine.yield()
  if self.is_gone then error(GONE, 0) end
end

---Has `cleanup` called when the handler ends, however it does.
---@param cleanup function
function Exchange:defer(cleanup) table.insert(self.cleanups, 1, cleanup) end

---@return number bytes 0 for a chunked body
function Exchange:declared_size() return tonumber(self.headers["content-length"] or "") or 0 end

---Hands each part of the body to `take`.
---@param limit number bytes
---@param take fun(part: string)
function Exchange:read(limit, take)
  local size, too_large = 0, ("the request's body is over the limit of %d bytes"):format(limit)
  if self.stage == "head" then
    if self:declared_size() > limit then exchange.refuse(413, too_large) end
    self.stage = "body"
    self.listener:read_body(self.id)
  end
  while self.stage == "body" or #self.parts > 0 do
    if #self.parts == 0 then self:wait() end
    local part = table.concat(self.parts)
    self.parts, size = {}, size + #part
    if size > limit then exchange.refuse(413, too_large) end
    take(part)
  end
end

---@param status integer
---@param body? table|string JSON, or plain text
function Exchange:reply(status, body)
  local is_json = type(body) == "table"
  if type(body) == "table" then body = json.encode(body) end
  self.listener:respond(self.id, status, {
    ["Content-Type"] = is_json and "application/json" or "text/plain; charset=utf-8",
    ["X-Content-Type-Options"] = "nosniff",
    ["Retry-After"] = status == 503 and "1" or nil,
    ["WWW-Authenticate"] = status == 401 and "Bearer" or nil,
  }, body or "")
  self.stage = "answered"
end

---Sends a server-sent event.
---@param event table
function Exchange:send(event)
  if self.stage ~= "streaming" then
    self.listener:respond(
      self.id,
      200,
      { ["Content-Type"] = "text/event-stream", ["Cache-Control"] = "no-cache" }
    )
    self.stage = "streaming"
  end
  self.listener:write(self.id, "data: " .. json.encode(event) .. "\n\n")
end

---Whether the client has yet to read much of what was sent.
---@return boolean
function Exchange:is_backed_up() return self.listener:backlog(self.id) > MAX_BACKLOG end

---The body that both SGLang's and OpenAI's clients understand.
---@param refusal qhost.Refusal
---@return table
local function error_body(refusal)
  local kind = ERROR_TYPES[refusal.status] or "invalid_request_error"
  return { error = { message = refusal.message, type = kind, param = json.null, code = refusal.status } }
end

---@param self qhost.Exchange
---@param raised any
local function answer_failure(self, raised)
  if type(raised) ~= "table" then
    progress.say("qhost: a request failed: " .. tostring(raised))
    raised = { status = 500, message = tostring(raised) }
  end
  raised.message = raised.message:sub(1, LONGEST_MESSAGE)
  local body = (self.error_body or error_body)(raised)
  if self.stage == "streaming" then return self:send(body) end
  local is_unsent = self.stage == "head" and (self.headers.expect or self:declared_size() > MAX_DISCARDED)
  if is_unsent or pcall(self.read, self, MAX_DISCARDED, function() end) then
    self:reply(raised.status, body)
  else
    self.listener:hang_up(self.id)
  end
end

---@param self qhost.Exchange
---@param handler fun(request: qhost.Exchange)
local function run(self, handler)
  local ok, raised = pcall(handler, self)
  for _, cleanup in ipairs(self.cleanups) do
    local cleaned, failure = pcall(cleanup)
    if not cleaned then progress.say("qhost: " .. tostring(failure)) end
  end
  if not ok and raised ~= GONE then answer_failure(self, raised) end
  if self.stage == "streaming" then self.listener:write(self.id, "data: [DONE]\n\n", true) end
end

---Runs the handler until it next waits.
function Exchange:resume()
  if coroutine.status(self.thread) == "suspended" then assert(coroutine.resume(self.thread)) end
end

---@param event qhost.RequestEvent any but the head
function Exchange:receive(event)
  if event.kind == "data" then table.insert(self.parts, event.bytes) end
  if event.kind == "end" then self.stage = "read" end
  self.is_gone = event.kind == "gone"
  self:resume()
end

---@param listener qhost.Listener
---@param head qhost.RequestEvent
---@param handler fun(request: qhost.Exchange)
---@return qhost.Exchange
function exchange.new(listener, head, handler)
  local method, path, fields = head.bytes:match "^(%Z*)%z(%Z*)%z(.*)$"
  local headers = {}
  for name, value in fields:gmatch "(%Z*)%z(%Z*)%z" do
    name = name:lower()
    headers[name] = headers[name] and headers[name] .. ", " .. value or value
  end
  local self = { method = method, path = path, headers = headers, listener = listener, id = head.request }
  self.stage, self.parts, self.cleanups = "head", {}, {}
  self.thread = coroutine.create(function() run(self, handler) end)
  return setmetatable(self, Exchange)
end

return exchange
