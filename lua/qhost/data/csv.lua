-- CSV and TSV as people and spreadsheets write them: finding the separator and the header, and reading a row.
local fail = require "qhost.fail"
local fields = require "qhost.data.fields"
local json = require "qhost.json"
local structured = require "qhost.data.structured"

local csv = {}

local SEPARATORS = { ",", "\t", ";", "|" }
local HEADER_ROWS = 30 -- the header is among the first so many that aren't blank
local MAX_COLUMNS = 10000

---The cell whose opening quote is at `quote`, and where it ends. Nil if text follows its closing quote.
---@param row string
---@param quote integer
---@param separator string
---@return string? cell
---@return integer stop
local function quoted_cell(row, quote, separator)
  local close = row:find('"', quote + 1, true)
  while close and row:sub(close + 1, close + 1) == '"' do
    close = row:find('"', close + 2, true)
  end
  local stop = close and row:match("^ *()", close + 1)
  if not stop or (stop <= #row and row:sub(stop, stop) ~= separator) then return nil, 0 end
  return (row:sub(quote + 1, close - 1):gsub('""', '"'):gsub("\r\n?", "\n")), stop
end

---@param row string
---@param separator string
---@param padded? boolean whether the spaces around an unquoted cell are layout
---@return string[]
local function split(row, separator, padded)
  local cells, start = {}, 1
  repeat
    local quote, cell, stop = row:match('^ *()"', start), nil, 0
    if quote then
      cell, stop = quoted_cell(row, quote, separator)
    end
    if not cell then
      stop = row:find(separator, start, true) or #row + 1
      cell = row:sub(start, stop - 1)
      -- Many TSV files quote nothing, and a cell may then start with a quotation.
      if quote and (separator ~= "\t" or cell:find "[\r\n]" or not row:sub(1, stop):find('"', quote + 1)) then
        fail('cell %d has text after its closing quote; inside quotes, write " as ""', #cells + 1)
      end
      if padded then cell = cell:match(".*[^ ]", cell:find "[^ ]" or #cell + 1) or "" end
    end
    if #cells == MAX_COLUMNS then fail("the row has over %d cells", MAX_COLUMNS) end
    cells[#cells + 1], start = cell, stop + 1
  until stop > #row
  return cells
end

---@class qhost.data.Header
---@field separator string
---@field index integer among the rows that aren't blank
---@field line integer
---@field names string[] folded, and "" for a column without a name
---@field padded boolean
---@field score number how surely this row is the header

---A row that names two columns that we look for is a header. Short of that, one may be if it names several
---columns and is as wide as the next row, which a title isn't, or if it is one known name alone.
---@param cells string[]
---@param following string[]?
---@param wanted table<string, true>
---@return number
local function header_score(cells, following, wanted)
  local named, known = 0, 0
  for _, cell in ipairs(cells) do
    local name = fields.fold(cell)
    if name ~= "" then named = named + 1 end
    if wanted[name] or fields.KNOWN[name] then known = known + 1 end
  end
  if known >= 2 then return 3 end
  if named >= 2 and (not following or #following == #cells) then return 2 end
  return known
end

---The first of the rows that look most like a header when `separator` splits them.
---@param file qhost.RecordFile
---@param separator string
---@param wanted table<string, true>
---@return qhost.data.Header?
local function best_header(file, separator, wanted)
  local best, following = nil, nil
  local count = file:find("rows", separator, HEADER_ROWS + 1)
  for index = count, 1, -1 do
    local row, line = file:record(index)
    local ok, cells = pcall(split, row, separator)
    local score = ok and index <= HEADER_ROWS and header_score(cells, following, wanted) or 0
    if score == 2 and index == count and count > 1 then score = 0 end -- the last row has no next row to match
    if score > 0 and score >= (best and best.score or 0) then
      local padded = row:find(separator .. " ", 1, true) ~= nil
      best =
        { separator = separator, index = index, line = line, names = cells, padded = padded, score = score }
    end
    following = ok and cells or nil
  end
  return best
end

---@param file qhost.RecordFile
---@param path string
---@param columns table<string, string>
---@return qhost.data.Header
function csv.find_header(file, path, columns)
  local wanted, best, rival = {}, nil, nil
  for _, column in pairs(columns) do
    wanted[fields.fold(column)] = true
  end
  for _, separator in ipairs(SEPARATORS) do
    local header = best_header(file, separator, wanted)
    local lead = header and best and (header.score - best.score) * 2 * HEADER_ROWS + best.index - header.index
    if header and (not lead or lead > 0) then
      best, rival = header, nil
    elseif header and lead == 0 and header.score > 1 then
      rival = header
    end
  end
  if not best then
    fail("%s:1: expected JSON objects, or a row of column names such as prompt,completion", path)
  end
  ---@cast best qhost.data.Header
  if rival then
    local both = json.encode(best.separator) .. " or " .. json.encode(rival.separator)
    fail("%s:%d: the separator could be %s; quote the column names", path, best.line, both)
  end
  local seen = {}
  for i, cell in ipairs(best.names) do
    local name = fields.fold(cell)
    if seen[name] then fail("%s:%d: two columns are named '%s'", path, best.line, name) end
    best.names[i], seen[name] = name, name ~= ""
  end
  return best
end

---Where semicolons separate cells, a spreadsheet writes 3.5 as 3,5, and 1234.5 as 1.234,5.
---@param answer string
---@return string
local function with_decimal_point(answer)
  local grouped, decimals =
    answer:gsub("\194\160", " "):gsub("\226\128\175", " "):match "^(%-?%d+[. ][%d. ]+),(%d+)$"
  if grouped then return grouped:gsub("[. ]", "") .. "." .. decimals end
  local whole, fraction = answer:match "^(%-?%d+),(%d+)$"
  if answer:find "^%-?[1-9]%d?%d?%.%d%d%d$" then
    fields.note "with ';' between cells, an answer such as 12.000 is read as 12; write twelve thousand as 12000"
  end
  if not whole then return answer end
  if #fraction == 3 and whole:find "^%-?[1-9]%d?%d?$" then
    fail("the answer %s could be %s%s or %s.%s; write one of those", answer, whole, fraction, whole, fraction)
  end
  return whole .. "." .. fraction
end

---A cell is text, unless it is a message or a list of them.
---@param cell any
---@return any
local function with_messages(cell)
  if type(cell) ~= "string" or not cell:find "^[%s[]*{%s*[\"']" then return cell end
  local value = structured.decode(cell)
  if not value and cell:find "^%s*%[%s*{%s*[\"']role[\"']" then
    structured.value(cell, "a list of messages")
  end
  if value and json.is_object(value[1]) then return (value[1].role or value[1].from) and value or cell end
  return value and value.role and value.content and value or cell
end

---@param header qhost.data.Header
---@param row string
---@param columns table<string, string>
---@return table record
function csv.record(header, row, columns)
  local names, cells, record = header.names, split(row, header.separator, header.padded), json.object()
  local repeats = true
  for i = 1, math.max(#names, #cells) do
    local name, cell = names[i], cells[i]
    if (not cell and name ~= "") or (not name and cell:find "%S") then
      local hint = name and "" or "; put quotes around a cell that holds the separator"
      fail("the row has %d cells, and the header on line %d has %d%s", #cells, header.line, #names, hint)
    end
    if name and name ~= "" then
      record[name] = cell ~= "" and cell or nil -- as null in JSON
      repeats = repeats and fields.fold(cell) == name
    end
  end
  if repeats then fail "the row repeats the header; remove it" end

  fields.apply_columns(record, columns)
  for name, cell in pairs(record) do
    if fields.KNOWN[name] then record[name] = with_messages(cell) end
  end
  if header.separator == ";" and type(record.answer) == "string" then
    record.answer = with_decimal_point(record.answer)
  end
  return record
end

return csv
