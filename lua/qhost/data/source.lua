-- A data set's file, whatever its format, as records that are parsed when they are asked for.
local csv = require "qhost.data.csv"
local fail = require "qhost.fail"
local fields = require "qhost.data.fields"
local files = require "qhost.files"
local foreign = require "qhost.data.foreign"
local is_utf8 = require("qhost.text").is_utf8
local json = require "qhost.json"
local native = require "qhost.native.records"
local progress = require "qhost.progress"
local structured = require "qhost.data.structured"
local without_bom = require("qhost.text").without_bom

local source = {}

local OTHER_FORMATS = {
  ["PK\3\4"] = "a zip archive or an Excel workbook",
  ["\208\207\17\224"] = "an Excel workbook",
  ["\40\181\47\253"] = "compressed with zstd",
  ["\2537zXZ"] = "compressed with xz",
  ["BZh91AY"] = "compressed with bzip2",
  ["version https://git-lfs"] = "a Git LFS pointer",
}

---@class qhost.data.Source
---@field path string
---@field size number of its text
---@field count integer
---@field package file qhost.RecordFile
---@field package columns table<string, string>
---@field package header? qhost.data.Header
---@field package warned? boolean
local Source = {}
Source.__index = Source

---Detects the format from the file's first bytes. The extension counts only where those are ambiguous.
---@param path string
---@param head string
---@return "lines"|"values"|"rows"
local function layout_of(path, head)
  for magic, format in pairs(OTHER_FORMATS) do
    if head:sub(1, #magic) == magic then
      fail("%s is %s; give Parquet, Arrow, or JSONL, JSON, CSV or TSV, plain or gzipped", path, format)
    end
  end
  local start = without_bom(head):match "^%s*(.*)"
  local extension = path:lower():gsub("%.gz$", ""):match "%.(%a+)$" or ""
  if start:find "^%[%s*[{%]]" or start:find "^{[ \t]*[\r\n]" then return "values" end
  if start:find '^{%s*["}]' or start == "" then return "lines" end
  if extension:find "json" then return start:find "^%[" and "values" or "lines" end
  return "rows"
end

---@param text string
---@return table
local function json_record(text)
  -- Any line may have a byte order mark, if files were joined with cat.
  local ok, record = pcall(json.decode, structured.without_nan(without_bom(text)))
  if not (ok and json.is_object(record)) then
    local cause = ok and "" or ": " .. tostring(record)
    local is_whole = text:find "[\r\n]"
    fail("%s one JSON object%s", is_whole and "this record must be" or "each line must be", cause)
  end
  for key, value in pairs(record) do
    if value == json.null then record[key] = nil end
  end
  return record
end

---@param text string
---@param origin string
---@return table
function Source:parse(text, origin)
  local is_valid = is_utf8(text)
  if self.header then
    if not is_valid then fail "this is not UTF-8 text; save the file as CSV UTF-8" end
    return csv.record(self.header, text, self.columns)
  end
  if not is_valid and not self.warned then
    self.warned = true
    progress.say(origin .. ": bytes that aren't UTF-8, here and below, are read as U+FFFD")
  end
  local record = json_record(text)
  fields.apply_columns(record, self.columns)
  return record
end

---@param index integer
---@return table
function Source:record(index)
  local found, text, line =
    pcall(self.file.record, self.file, index + (self.header and self.header.index or 0))
  if not found then fail("%s: %s", self.path, tostring(text)) end
  local origin = ("%s:%d"):format(self.path, line)
  local ok, record = pcall(self.parse, self, text, origin)
  if not ok then fail("%s: %s", origin, tostring(record)) end
  fields.sources[record] = { origin = origin, columns = self.columns }
  return record
end

function Source:close() self.file:close() end

---@param path string
---@param bytes? string
---@return qhost.RecordFile file, number size
local function open_text(path, bytes)
  if bytes then return native.open(path, bytes) end
  local unpacked, unpacked_size = foreign.open_named(path)
  if unpacked and unpacked_size then return unpacked, unpacked_size end
  if files.is_folder(path) then fail("%s is a folder; give its files, as in %s/train*.jsonl", path, path) end
  local file, size = native.open(path)
  unpacked, unpacked_size = foreign.open_file(path, file:head())
  if unpacked then file:close() end
  return unpacked or file, unpacked_size or size
end

---@param path string
---@param columns table<string, string>
---@param bytes? string stands in for the file's content, as a fuzzer needs
---@return qhost.data.Source
function source.open(path, columns, bytes)
  local file, size = open_text(path, bytes)
  local layout = layout_of(path, file:head())
  local header = layout == "rows" and csv.find_header(file, path, columns) or nil
  local count, fault = file:find(layout, header and header.separator)
  if fault then fail("%s:%s", path, fault) end
  count = count - (header and header.index or 0)
  if count == 0 then fail("%s has no records", path) end
  local self = { path = path, size = size, count = count, file = file, columns = columns, header = header }
  return setmetatable(self, Source)
end

return source
