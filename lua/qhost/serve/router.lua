-- Takes a request from its head to its route: who sent it, where it goes, and its body.
local access = require "qhost.serve.access"
local exchange = require "qhost.serve.exchange"
local openai = require "qhost.serve.openai"
local requests = require "qhost.serve.requests"
local sglang = require "qhost.serve.sglang"
local tables = require "qhost.tables"

local router = {}

local MIB = 2 ^ 20
local BODIES_AT_ONCE = 32 -- of the largest size

---@class qhost.Route
---@field methods table<string, true>
---@field answer fun(service: qhost.Service, request: qhost.Exchange, asked: any)
---@field reads_body? boolean the route reads the body itself
---@field error_body? fun(service: qhost.Service, refusal: qhost.Refusal): table

---A path that ends in a slash matches every path below it.
---@type table<string, qhost.Route>
local ROUTES = tables.merge(sglang.routes, openai.routes)

local TAKES_JSON = tables.set(requests.paths)

---@param request qhost.Exchange
---@return qhost.Route
local function find_route(request)
  local path = request.path
  local route = ROUTES[path] or ROUTES[path:match "^/[^/]*/"] or ROUTES[path:match "^/[^/]*/[^/]*/"]
  if not route then exchange.refuse(404, "there is no route " .. path) end
  if not route.methods[request.method] then
    exchange.refuse(405, path .. " doesn't take " .. request.method)
  end
  return route
end

---@param service qhost.Service
---@param setup { key?: string, host: string, max_body_mib: number }
---@return fun(request: qhost.Exchange) handler
function router.new(service, setup)
  local limit, buffered = math.floor(setup.max_body_mib * MIB), 0

  ---@param request qhost.Exchange
  ---@return string
  local function read_body(request)
    local parts, size = {}, 0
    request:defer(function() buffered = buffered - size end)
    request:read(limit, function(part)
      if buffered + #part > BODIES_AT_ONCE * limit then
        exchange.refuse(503, "too many large requests are arriving")
      end
      parts[#parts + 1], size, buffered = part, size + #part, buffered + #part
    end)
    buffered, size = buffered - size, 0
    return table.concat(parts)
  end

  ---@param request qhost.Exchange
  ---@return table
  local function read_json(request)
    if not (request.headers["content-type"] or "application/json"):lower():find "^application/json" then
      exchange.refuse(415, "send the body with Content-Type: application/json")
    end
    local asked, message = requests.parse(request.path, read_body(request), service)
    if message then exchange.refuse(400, message) end
    return assert(asked)
  end

  return function(request)
    access.check(request, setup.key, setup.host)
    local route = find_route(request)
    request.error_body = route.error_body and function(refusal) return route.error_body(service, refusal) end
    if TAKES_JSON[request.path] then return route.answer(service, request, read_json(request)) end
    if not route.reads_body then read_body(request) end
    route.answer(service, request)
  end
end

return router
