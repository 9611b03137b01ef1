---@meta qhost.native.records
local records = {}

---A data set's file as UTF-8 text, and where its records lie.
---@class qhost.RecordFile
local RecordFile = {}

---The first 4 KiB.
---@return string
function RecordFile:head() end

---Finds the records afresh, leaving out blank ones.
---@param layout "lines"|"values"|"rows"
---@param separator? string of a row's cells
---@param limit? integer
---@return integer count
---@return string? fault "LINE: cause", if one ended the search
function RecordFile:find(layout, separator, limit) end

---@param index integer
---@return string text
---@return integer line where it starts
function RecordFile:record(index) end

function RecordFile:close() end

---@param path string
---@param bytes? string stands in for the file's content
---@return qhost.RecordFile
---@return number size of the text, after gzip and UTF-16
function records.open(path, bytes) end

---The paths that match a shell's pattern, sorted.
---@param pattern string
---@return string[]
function records.glob(pattern) end

return records
