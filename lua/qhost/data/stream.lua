-- A list whose items are made when they are asked for. `#list` and `list[i]` work on it; `ipairs` doesn't.
local random = require "qhost.random"

local stream = {}

local MAX_TRIES = 10000

---@class qhost.data.Stream
---@field count integer
---@field make fun(index: integer): table? nil for an item that is left out
---@field report? fun(): string what has been left out so far

---@type table<userdata, qhost.data.Stream>
local streams = setmetatable({}, { __mode = "k" })

---The item at `index` or, if that is left out, another that depends on the index alone. So every place holds
---an item, and a run resumes with no state.
---@param self qhost.data.Stream
---@param index integer
---@return table
local function item_or_substitute(self, index)
  local item = self.make(index)
  if item then return item end
  local rng = random.new("stand-in", index)
  for _ = 1, MAX_TRIES do
    item = self.make(rng:integer(1, self.count))
    if item then return item end
  end
  error(self.report(), 0)
end

---@param self qhost.data.Stream
---@return table[] list a userdata, since LuaJIT gives a table no __len
function stream.new(self)
  local list = newproxy(true)
  local meta = getmetatable(list)
  meta.__len = function() return self.count end
  meta.__tostring = function() return ("a stream of %d"):format(self.count) end
  meta.__index = function(_, index)
    local is_inside = type(index) == "number" and index % 1 == 0 and index >= 1 and index <= self.count
    return is_inside and item_or_substitute(self, index) or nil
  end
  streams[list] = self
  return list --[[@as table]]
end

---What lies behind `list`, if it is a stream.
---@param list any
---@return qhost.data.Stream?
function stream.of(list) return streams[list] end

---A list of the first `held_count` items in `order` that aren't left out, and a stream of those after them.
---@param self qhost.data.Stream
---@param order integer[]
---@param held_count integer
---@return table[] train, table[] held_out
function stream.split(self, order, held_count)
  local held_out, used = {}, 0
  while #held_out < held_count do
    used = used + 1
    if used == self.count or used > MAX_TRIES * (#held_out + 1) then error(self.report(), 0) end
    held_out[#held_out + 1] = self.make(order[used])
  end
  local function make(index) return self.make(order[used + index]) end
  return stream.new { count = self.count - used, make = make, report = self.report }, held_out
end

return stream
