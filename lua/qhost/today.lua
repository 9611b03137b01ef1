-- The date that chat templates write. It is fixed for a run, so that a resume tomorrow sees the same prompts.
local json = require "qhost.json"

local today = {}

---The local time at which the run first started, counted as if it were UTC. nil outside a run.
---@type integer?
today.frozen = nil

---@return integer
local function local_time()
  local now = os.time()
  local sign, hours, minutes = tostring(os.date("%z", now)):match "(.)(%d%d)(%d%d)"
  return now + (sign == "-" and -60 or 60) * (60 * hours + minutes)
end

---Takes the date of the run in `folder`, or keeps this start's for a new one.
---@param folder string
function today.freeze(folder)
  local ok, marker = pcall(json.read, folder .. "/run.json")
  local stored = ok and type(marker) == "table" and marker.template_time
  today.frozen = type(stored) == "number" and stored or today.frozen or local_time()
end

---@param field string one of strftime's, such as %d
---@return string
function today.format(field)
  return tostring(today.frozen and os.date("!" .. field, today.frozen) or os.date(field))
end

return today
