-- Turns a server's reply into the completion that the in-process sampler would give, or says what is wrong.
local fail = require "qhost.fail"
local http = require "qhost.http"
local json = require "qhost.json"
local routes = require "qhost.rollout.routes"
local tables = require "qhost.tables"

local completion = {}

local ROUNDING = 1e-3 -- by which a log-prob may exceed 0

---@param value any
---@return boolean
local function is_given(value) return value ~= nil and value ~= json.null end

---@param value any from a server
---@return string
local function shown(value) return type(value) == "table" and "a table" or http.excerpt(tostring(value)) end

---@param reply qhost.rollout.Reply
---@param request qhost.rollout.Request
---@param vocab_size integer
local function check(reply, request, vocab_size)
  if reply.finish ~= "stop" and reply.finish ~= "length" then
    if not is_given(reply.finish) then fail "the reply has no finish reason" end
    local detail = is_given(reply.detail) and ": " .. shown(reply.detail) or ""
    fail("the generation ended with '%s'%s", shown(reply.finish), detail)
  end
  if is_given(reply.prompt_length) and reply.prompt_length ~= #request.prompt then
    fail("the server read %s of the prompt's %d tokens", shown(reply.prompt_length), #request.prompt)
  end
  local tokens, logp, is_allowed = reply.tokens, reply.logp, request.options.is_allowed
  if type(tokens) ~= "table" or type(logp) ~= "table" or #tokens == 0 or #tokens ~= #logp then
    fail "the reply lacks its token ids, or a log-prob for each"
  end
  if #tokens > request.max_tokens then
    fail("the reply has %d tokens, and at most %d were asked for", #tokens, request.max_tokens)
  end
  for i, id in ipairs(tokens) do
    if type(id) ~= "number" or id % 1 ~= 0 or id < 0 or id >= vocab_size then
      fail("token %d is %s, but this model's ids are 0 to %d", i, shown(id), vocab_size - 1)
    end
    if is_allowed and not is_allowed[id] then fail("token %d is %d, which isn't an allowed id", i, id) end
    if type(logp[i]) ~= "number" or logp[i] > ROUNDING or logp[i] == -math.huge then
      fail("the log-prob of token %d is %s", i, shown(logp[i]))
    end
  end
end

---Servers differ on stops: SGLang's ignore_eos also ignores stop ids, and none takes many strings.
---@param tokens integer[]
---@param o table
---@param tokenizer? qhost.Tokenizer
---@return integer? length up to and with the first stop, if there is one
local function length_to_stop(tokens, o, tokenizer)
  local length
  for i = #tokens, 1, -1 do
    if o.is_stop[tokens[i]] then length = i end
  end
  if #o.stop_strings == 0 or not tokenizer then return length end
  local function holds_stop(count)
    local text = tokenizer:decode(tables.slice(tokens, 1, count))
    for _, stop in ipairs(o.stop_strings) do
      if text:find(stop, 1, true) then return true end
    end
  end
  local too_few, enough = 0, length or #tokens
  if not holds_stop(enough) then return length end
  while enough - too_few > 1 do
    local middle = math.floor((too_few + enough) / 2)
    if holds_stop(middle) then
      enough = middle
    else
      too_few = middle
    end
  end
  return enough
end

---@param reply qhost.rollout.Reply
---@param request qhost.rollout.Request
---@param api qhost.rollout.Api
---@param handle qhost.ModelHandle
---@param length integer of the completion, as it is kept
---@return (string|false)[]
local function read_routes(reply, request, api, handle, length)
  if type(reply.routes) ~= "string" then fail("the reply has no routed experts; %s", api.routes_hint) end
  local ok, found =
    pcall(routes.decode, handle, reply.routes, api.routes_layout, #request.prompt + #reply.tokens)
  if not ok then fail("the reply's routed experts: %s", found) end
  local kept = tables.slice(found, 1, #request.prompt + length - 1) ---@type (string|false)[]
  kept[#kept + 1] = false
  return kept
end

---Raises an error for a reply that can't be trained on.
---@param body table
---@param request qhost.rollout.Request
---@param api qhost.rollout.Api
---@param model qhost.Model
---@param handle qhost.ModelHandle the model's, without weights and on this rank alone
---@return qhost.Completion
function completion.read(body, request, api, model, handle)
  local reply = api.read(body)
  check(reply, request, model.vocab_size)
  local stopped = length_to_stop(reply.tokens, request.options, model.tokenizer)
  local length = stopped or #reply.tokens
  return {
    tokens = tables.slice(reply.tokens, 1, length),
    logp = tables.slice(reply.logp, 1, length),
    finish = stopped and "stop" or reply.finish,
    routes = request.options.wants_routes and read_routes(reply, request, api, handle, length) or nil,
  }
end

return completion
