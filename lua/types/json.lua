---@meta qhost.native.json
local json = {}

---@type integer
json.max_file_bytes = 0

---@param text string
---@param null any stands for null
---@param key_orders table<table, string[]> receives each object's keys, in file order
---@param literals table<table, table> receives the text of numbers such as 1.10, by table and key
---@return any
function json.decode(text, null, key_orders, literals) end

return json
