-- Several updates from one rollout.
local options = require "qhost.options"
local tables = require "qhost.tables"

local minibatches = {}

local OPTIONS = {
  count = { type = "integer", min = 1, default = 1 },
  epochs = { type = "integer", min = 1, default = 1 },
  rng = { type = "table" },
}

---Deals the batch into `count` nearly equal parts, `epochs` times over. None is empty unless the batch is.
---@generic T
---@param batch T[]
---@param opts? { count?: integer, epochs?: integer, rng?: qhost.Random } `rng` shuffles before each epoch
---@return T[][]
function minibatches.deal(batch, opts)
  local o = options.check("q.rl.minibatches", opts, OPTIONS)
  local parts, order, count = {}, tables.slice(batch), math.max(math.min(o.count, #batch), 1)
  for _ = 1, o.epochs do
    if o.rng and count > 1 then o.rng:shuffle(order) end
    for part = 1, count do
      local first, last = math.floor((part - 1) * #order / count) + 1, math.floor(part * #order / count)
      parts[#parts + 1] = tables.slice(order, first, last)
    end
  end
  return parts
end

local ADDED = { tokens = true, sequences = true }

---@param list table<string, any>[]
---@param weights number[]
---@return table<string, any>
local function average(list, weights)
  local found, result = {}, {}
  for index, values in ipairs(list) do
    for name, value in pairs(values) do
      found[name] = found[name] or { values = {}, weights = {} }
      table.insert(found[name].values, value)
      table.insert(found[name].weights, weights[index])
    end
  end
  for name, each in pairs(found) do
    local first, sum, total = each.values[1], 0, 0
    for index, value in ipairs(type(first) == "number" and each.values or {}) do
      sum, total = sum + each.weights[index] * value, total + each.weights[index]
    end
    result[name] = type(first) == "table" and average(each.values, each.weights)
      or total > 0 and sum / total
      or first
  end
  return result
end

---One table of metrics from the results of several calls of backward and step. Counts are added, and the rest
---are averaged, by tokens where there are any. Only the first logp_gap compares the sampler with the trainer.
---@param list table<string, any>[]
---@return table<string, any>
function minibatches.merge_stats(list)
  local weights, counts = {}, {}
  for index, stats in ipairs(list) do
    if type(stats) ~= "table" then error(("q.rl.merge_stats: item %d is not a table"):format(index), 2) end
    weights[index], counts.logp_gap = stats.tokens or 1, counts.logp_gap or stats.logp_gap
    for name in pairs(ADDED) do
      counts[name] = stats[name] and (counts[name] or 0) + stats[name] or counts[name]
    end
  end
  return tables.merge(average(list, weights), counts)
end

return minibatches
