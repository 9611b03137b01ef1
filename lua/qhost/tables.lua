-- The operations on tables and lists that Lua lacks.
local tables = {}

---A new table with the fields of each argument. Later ones win, and a nil is skipped.
---@param ... table?
---@return table
function tables.merge(...)
  local merged = {}
  for i = 1, select("#", ...) do
    for key, value in pairs(select(i, ...) or {}) do
      merged[key] = value
    end
  end
  return merged
end

---A new list of the items from `first` to `last`, by default all.
---@generic T
---@param list T[]
---@param first? integer
---@param last? integer
---@return T[]
function tables.slice(list, first, last) return table.move(list, first or 1, last or #list, 1, {}) end

---Appends `items` to `list`, and returns it.
---@generic T
---@param list T[]
---@param items T[]
---@return T[]
function tables.extend(list, items) return table.move(items, 1, #items, #list + 1, list) end

---@param list any[]
---@return table<any, true>
function tables.set(list)
  local set = {}
  for _, item in ipairs(list) do
    set[item] = true
  end
  return set
end

---A table's keys: numbers in order, then strings in order, then the rest.
---@param value table
---@return any[]
function tables.sorted_keys(value)
  local keys, ranks = {}, { number = 1, string = 2 }
  for key in pairs(value) do
    keys[#keys + 1] = key
  end
  table.sort(keys, function(a, b)
    local rank_a, rank_b = ranks[type(a)] or 3, ranks[type(b)] or 3
    if rank_a ~= rank_b then return rank_a < rank_b end
    return rank_a < 3 and a < b
  end)
  return keys
end

return tables
