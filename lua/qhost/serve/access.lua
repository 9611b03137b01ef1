-- Who may use the server.
local exchange = require "qhost.serve.exchange"
local native = require "qhost.native.listener"

local access = {}

---@param host string a Host header
---@param own string the name that the server was given
---@return boolean
local function is_local(host, own)
  local name = host:lower():gsub(":%d*$", "")
  return name == "localhost"
    or name == "[::1]"
    or name == own:lower()
    or name:find "^127%.%d+%.%d+%.%d+$" ~= nil
end

---Without a key, any client on this machine is trusted, which would include a web page in a local browser. This
---refuses the headers that browsers add, and a foreign Host (DNS rebinding).
---@param headers table<string, string>
---@param host string
local function refuse_web_pages(headers, host)
  if headers.origin or (headers["sec-fetch-site"] or "none") ~= "none" then
    exchange.refuse(403, "a server without an API key takes no requests from web pages")
  end
  if headers.host and not is_local(headers.host, host) then
    exchange.refuse(403, "a server without an API key must be called localhost or 127.0.0.1")
  end
end

---@param request qhost.Exchange
---@param key? string
---@param host string
function access.check(request, key, host)
  if not key then return refuse_web_pages(request.headers, host) end
  if request.path == "/health" then return end
  local scheme, token = (request.headers.authorization or ""):match "^(%a+) +(%S+)"
  if not (scheme and scheme:lower() == "bearer" and native.secrets_match(token, key)) then
    exchange.refuse(401, "the API key is missing or wrong: send it as Authorization: Bearer KEY")
  end
end

return access
