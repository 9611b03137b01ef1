-- Random routes for a rehearsal. Seeded routers favour a few experts, which would make the times too low.
local ffi = require "ffi"
local random = require "qhost.random"

local routes = {}

local TICKETS = 2 ^ 16
local PERIOD = 4096 -- rows after which the picks repeat, since drawing is slow

---Means over the layers that have experts.
---@class qhost.ExpertLoad
---@field hit number experts that have a row
---@field picks number their rows

---A list to draw from uniformly: each popularity rank, repeated in proportion to its chance.
---@param experts integer
---@param skew number
---@return integer[]
local function tickets_for(experts, skew)
  local total, tickets = 0, {}
  for n = 1, experts do
    total = total + n ^ -skew
  end
  for n = 1, experts do
    for _ = 1, math.ceil(TICKETS * n ^ -skew / total) do
      tickets[#tickets + 1] = n
    end
  end
  return tickets
end

---@param counts number[] each expert's rows
---@param first integer
---@param held integer
---@return qhost.ExpertLoad
local function load_of(counts, first, held)
  local load = { hit = 0, picks = 0 }
  for expert = first, first + held - 1 do
    load.hit, load.picks = load.hit + math.min(counts[expert], 1), load.picks + counts[expert]
  end
  return load
end

---Draws the picks of `rows` rows. The others, up to `capacity`, are padding and pick for themselves.
---@param costs qhost.Costs
---@param rows integer
---@param capacity integer
---@return string picks as stand_in.force_routes takes them
---@return qhost.ExpertLoad own this rank's
---@return qhost.ExpertLoad busiest that of each layer's busiest rank
function routes.draw(costs, rows, capacity)
  local top_k, held, layers = costs.top_k, costs.held_experts, #costs.expert_layers
  local rng, tickets = random.new(rows), tickets_for(costs.experts, costs.settings.skew)
  if layers == 0 then return "", { hit = 0, picks = 0 }, { hit = 0, picks = 0 } end
  local picks = ffi.new("int32_t[?]", costs.layers * capacity * top_k, -1)
  local drawn = math.min(rows, PERIOD)
  local own, busiest = { hit = 0, picks = 0 }, { hit = 0, picks = 0 }
  for _, layer in ipairs(costs.expert_layers) do
    local by_popularity, counts, last_row = {}, {}, {}
    for expert = 1, costs.experts do
      by_popularity[expert], counts[expert], last_row[expert] = expert, 0, -1
    end
    rng:shuffle(by_popularity)
    local at = layer * capacity * top_k
    for pick = 0, drawn * top_k - 1 do
      local row = math.floor(pick / top_k)
      local expert
      repeat
        expert = by_popularity[tickets[math.floor(rng:uniform() * #tickets) + 1]]
      until last_row[expert] < row
      picks[at + pick], counts[expert], last_row[expert] = expert - 1, counts[expert] + rows / drawn, row
    end
    for row = drawn, rows - 1, drawn do
      ffi.copy(
        picks + at + row * top_k,
        picks + at,
        math.min(drawn, rows - row) * top_k * ffi.sizeof "int32_t"
      )
    end
    local first = load_of(counts, 1, held)
    for key, value in pairs(first) do
      local most = value
      for expert = held + 1, costs.experts, held do
        most = math.max(most, load_of(counts, expert, held)[key])
      end
      own[key], busiest[key] = own[key] + value / layers, busiest[key] + most / layers
    end
  end
  return ffi.string(picks, ffi.sizeof(picks)), own, busiest
end

return routes
