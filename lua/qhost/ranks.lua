-- One controller: the recipe runs on rank 0, and every rank carries out its calls to the native modules.
local buffer = require "string.buffer"
local native = require "qhost.native.ranks"

local ranks = {}

ranks.size, ranks.rank, ranks.local_rank = native.place()
ranks.describe = native.describe

---@class qhost.Call
---@field module? string where the function is; without one, it is a method of the first argument
---@field name string
---@field arguments { n: integer }
---@field once_per_node? boolean
---@field id? integer for the handle that it may return
---@field in_use? integer[] the ids of the handles that rank 0 can still reach

---@type table<integer, any>
local handles = {} -- this rank's own, by id

-- In a message, a table with one of these metatables stands for a handle, or for a value that stays on rank 0.
local Proxy, Unsent = {}, {}
---@type any
local CODING = { metatable = { Proxy, Unsent } }

---@type table<table, any>
local unsent_values = setmetatable({}, { __mode = "k" })

---Marks an argument of a mirrored function that only rank 0 reads. The other ranks get nil.
---@generic T
---@param value T
---@return T
function ranks.unsent(value)
  if ranks.size == 1 then return value end
  local marker = setmetatable({}, Unsent)
  unsent_values[marker] = value
  return marker
end

---Replaces the Proxy and Unsent markers with this rank's own values, in the arguments and in tables of options.
---@param received table
---@param original? table on rank 0
local function resolve(received, original)
  for key, value in pairs(received) do
    local kind = getmetatable(value)
    if kind == Proxy then
      received[key] = handles[value.id]
    elseif kind == Unsent then
      received[key] = original and unsent_values[original[key]]
    elseif type(value) == "table" and #value == 0 then
      resolve(value, original and original[key])
    end
  end
end

---@param in_use integer[]
local function close_all_but(in_use)
  local kept = {}
  for _, id in ipairs(in_use) do
    kept[id] = handles[id]
  end
  for id, handle in pairs(handles) do
    if not kept[id] then handle:close() end
  end
  handles = kept
end

---@param id integer
local function keep_handle(id, ...)
  if type((...)) == "userdata" then handles[id] = ... end
  return ...
end

---Rank 0 too acts on the message and not on the original, so that all ranks see the same arguments.
---@param message string
---@param arguments? table the originals, on rank 0
local function act(message, arguments)
  local call = buffer.new(CODING):set(message):decode() --[[@as qhost.Call]]
  resolve(call.arguments, arguments)
  close_all_but(call.in_use)
  if call.once_per_node and ranks.local_rank > 0 then return end
  local owner = call.module and require(call.module) or call.arguments[1]
  return keep_handle(call.id, owner[call.name](unpack(call.arguments, 1, call.arguments.n)))
end

local proxy_ids, last_id = setmetatable({}, { __mode = "k" }), 0

---@param id integer
local function wrap_handle(id, ...)
  if not handles[id] then return ... end
  local proxy = setmetatable({ id = id }, Proxy)
  proxy_ids[proxy] = id
  return proxy, select(2, ...)
end

---@param call { module?: string, name: string, once_per_node?: boolean }
local function call_everywhere(call, ...)
  ---@cast call qhost.Call
  last_id = last_id + 1
  call.id, call.arguments, call.in_use = last_id, { n = select("#", ...), ... }, {}
  for _, id in pairs(proxy_ids) do
    table.insert(call.in_use, id)
  end
  local function act_here(message) return act(message, call.arguments) end
  return wrap_handle(call.id, native.call(act_here, buffer.new(CODING):encode(call):get()))
end

---@param name string
function Proxy.__index(_, name)
  return function(...) return call_everywhere({ name = name }, ...) end
end

---The native module, or with several ranks, a proxy whose functions and handles work on all of them.
---@param module string
---@return any
function ranks.mirror(module)
  local mirrored, own = {}, require(module)
  for name in pairs(own) do
    mirrored[name] = function(...)
      if ranks.size == 1 then return own[name](...) end
      return call_everywhere({ module = module, name = name }, ...)
    end
  end
  return mirrored
end

---Calls a module's function on the first rank of each node, and returns what it returned here.
---@param module string
---@param name string
---@return any ...
function ranks.on_each_node(module, name, ...)
  if ranks.size == 1 then return require(module)[name](...) end
  return call_everywhere({ module = module, name = name, once_per_node = true }, ...)
end

---Starts the other ranks on this node. It must come before any mirrored call.
---@param size integer
---@param device? "cpu"|"cuda"
function ranks.launch(size, device)
  native.launch(size, device)
  ranks.size = native.place()
end

---The main loop of every rank but 0: runs the calls that rank 0 sends.
function ranks.serve() native.serve(act) end

return ranks
