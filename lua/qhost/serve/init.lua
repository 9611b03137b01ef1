-- `qhost serve`. One thread alternates between the network and the model.
local exchange = require "qhost.serve.exchange"
local interrupt = require "qhost.native.interrupt"
local native = require "qhost.native.listener"
local router = require "qhost.serve.router"
local service = require "qhost.serve.service"
local system = require "qhost.native.system"

local serve = {}

local NETWORK_SECONDS = 0.02 -- at most, between slices of sampling
local SHUTDOWN_SECONDS = 2 -- for the last replies

---@class qhost.ServeSettings
---@field quantize string|false
---@field max_memory_gib number
---@field context integer
---@field cache_tokens integer|false
---@field max_queue integer
---@field max_adapters integer
---@field max_body_mib number
---@field max_upload_gib number
---@field max_connections integer
---@field idle_seconds integer

---@class qhost.ServeSetup
---@field host string
---@field port integer
---@field key? string
---@field folder? string of adapters
---@field adapter? { name: string, folder: string } to load at the start

---@param listener qhost.Listener
---@param served qhost.Service
---@param handler fun(request: qhost.Exchange)
local function run_until_stopped(listener, served, handler)
  ---@type table<integer, qhost.Exchange>
  local open = {}

  local function poll_network(timeout)
    local deadline = system.clock() + NETWORK_SECONDS
    for _, request in pairs(open) do
      request:resume()
    end
    repeat
      local events, had_work = listener:poll(served:is_busy() and 0 or timeout)
      for _, event in ipairs(events) do
        if event.kind == "head" then
          open[event.request] = exchange.new(listener, event, handler)
          open[event.request]:resume()
        else
          open[event.request]:receive(event)
          if event.kind == "gone" then open[event.request] = nil end
        end
      end
      timeout = 0
    until not had_work or system.clock() > deadline
  end

  while not interrupt.pending_stop() do
    poll_network(1)
    if served:is_busy() then served:advance() end
  end
  served.is_stopping = true
  local deadline = system.clock() + SHUTDOWN_SECONDS
  while next(open) and system.clock() < deadline do
    poll_network(NETWORK_SECONDS)
  end
end

---Serves until a signal asks it to stop.
---@param name string of the model
---@param setup qhost.ServeSetup
---@param settings qhost.ServeSettings
function serve.run(name, setup, settings)
  local listener, port = native.open(setup.host, { -- before the slow load, since the port may be taken
    port = setup.port,
    loopback_only = not setup.key,
    connections = settings.max_connections,
    idle_seconds = settings.idle_seconds,
  })
  local model = require("qhost.model").load(name, {
    quantize = settings.quantize,
    adapter = setup.adapter and setup.adapter.folder,
    max_memory_gib = settings.max_memory_gib,
  })
  local served = service.new(model, setup.folder, settings)
  if setup.adapter then served.adapters:add(setup.adapter.name, setup.adapter.folder) end
  local handler =
    router.new(served, { key = setup.key, host = setup.host, max_body_mib = settings.max_body_mib })

  interrupt.defer_stops(true)
  print(
    ("listening on http://%s:%d"):format(setup.host:find ":" and "[" .. setup.host .. "]" or setup.host, port)
  )
  io.stdout:flush()
  local ok, failure = pcall(run_until_stopped, listener, served, handler)
  listener:close()
  served.adapters:remove_uploads()
  if not ok then error(failure, 0) end
end

return serve
