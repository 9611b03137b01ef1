---@meta qhost.native.json
local json = {}

---@type integer
json.max_file_bytes = 0

---@param text string
---@param null any stands for null
---@param key_orders table<table, string[]> receives each object's keys, in file order
---@return any
function json.decode(text, null, key_orders) end

return json
