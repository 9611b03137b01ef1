-- Formats values for a report.
local json = require "qhost.json"

local words = {}

words.MISSING = "–"

---The held-out results to show, most informative first.
words.HEADLINES = { "greedy", "reward_mean", "loss" }

local SECRETS =
  { "api_?key", "secret", "password", "%f[%w_]token$", "hf_token", "access_token", "auth_token" }

---@param value number
---@return string such as 12,345
function words.count(value)
  local backwards = ("%.0f"):format(value):reverse():gsub("%d%d%d", "%0,")
  return (backwards:reverse():gsub("^(%-?),", "%1"))
end

---@param value any
---@return string
function words.number(value)
  if type(value) ~= "number" then return words.MISSING end
  local size = math.abs(value)
  return size >= 1000 and size < 1e12 and words.count(value) or ("%.4g"):format(value + 0)
end

---@param seconds number?
---@return string
function words.duration(seconds)
  if not seconds then return words.MISSING end
  if seconds < 100 then return ("%.3g s"):format(seconds) end
  return seconds < 6000 and ("%.3g min"):format(seconds / 60) or ("%.1f h"):format(seconds / 3600)
end

---A report gets passed around, so it leaves out what an address has before its host or in its query.
---@param text any
---@return string
function words.without_credentials(text)
  if type(text) ~= "string" then text = json.encode(text) end
  return (text:gsub("://[^/%s]*@", "://…@"):gsub("(://[^%s?\"']*%?)[^%s\"']+", "%1…"))
end

---@param name string of a setting
---@return boolean
function words.is_secret(name)
  for _, pattern in ipairs(SECRETS) do
    if name:lower():find(pattern) then return true end
  end
  return false
end

---@param name string
---@param value any
---@return string
function words.setting(name, value)
  if value == nil then return words.MISSING end
  return type(value) == "string" and words.is_secret(name) and "(hidden)" or words.without_credentials(value)
end

---The values in nested objects, by names such as a/b.
---@param object table<string, any>
---@return table<string, any>
function words.flatten(object)
  local flat = {}
  for name, value in pairs(object) do
    if json.is_object(value) and next(value) then
      for inner, item in pairs(words.flatten(value)) do
        flat[name .. "/" .. inner] = item
      end
    else
      flat[name] = value
    end
  end
  return flat
end

---The most informative held-out result, such as "reward_mean", "4.5 → 31.2".
---@param summary table<string, any>?
---@return string? name, string? change
function words.held_out(summary)
  local before, after = summary and summary.before, summary and summary.after
  if not json.is_object(after) then return nil end
  local names = { unpack(words.HEADLINES) }
  for _, name in ipairs(table.move(json.keys(after), 1, 10, #names + 1, names)) do
    if type(after[name]) == "number" then
      local start = type(before) == "table" and before[name]
      return name, (start and words.number(start) .. " → " or "") .. words.number(after[name])
    end
  end
end

return words
