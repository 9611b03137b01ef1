-- A run's logs, which have a JSON object on each line and may be growing or torn.
local attempt = require "qhost.attempt"
local disk = require "qhost.disk"
local fail = require "qhost.fail"
local files = require "qhost.files"
local is_finite = require "qhost.is_finite"
local json = require "qhost.json"

local log = {}

---@param line string
---@return table? object
local function decode(line)
  local ok, value = attempt(json.decode, line)
  return ok and json.is_object(value) and value or nil
end

---Gives `take` each object after the byte `offset`. A missing file is empty, and a torn last line is left unread.
---@param path string
---@param take fun(object: table): boolean? false if the object is unfit
---@param offset? integer
---@return integer offset where to go on
---@return integer unfit the count of lines that were left out
function log.read(path, take, offset)
  local at, unfit = offset or 0, 0
  local file, problem, code = io.open(path, "rb")
  if not file and code == 2 then return at, 0 end -- ENOENT
  if not file then error("can't read " .. tostring(problem), 0) end
  file:seek("set", at)
  while true do
    local line, read_problem = file:read "*L"
    if read_problem then fail("can't read %s: %s", path, read_problem) end
    local object = line and decode(line)
    if not (object or line and line:sub(-1) == "\n") then break end
    if line:find "%S" and not (object and take(object) ~= false) then unfit = unfit + 1 end
    at = at + #line
  end
  file:close()
  return at, unfit
end

---@param metrics table
---@param take fun(name: string, value: number)
---@param prefix string
local function visit(metrics, take, prefix)
  for key, value in pairs(metrics) do
    if type(key) == "string" and type(value) == "table" then
      visit(value, take, prefix .. key .. "/")
    elseif type(key) == "string" and is_finite(value) then
      if key ~= "step" or prefix ~= "" then take(prefix .. key, value) end
    end
  end
end

---Gives `take` each finite number of a step's metrics but `step` itself. Nested ones are named a/b.
---@param metrics table<string, any>
---@param take fun(name: string, value: number)
function log.each_number(metrics, take) visit(metrics, take, "") end

---@param value any
---@return boolean
function log.is_step(value)
  return type(value) == "number" and value % 1 == 0 and value >= 0 and value < 2 ^ 53
end

---@param path string
---@param mode "ab"|"wb"
---@param bytes string
local function write(path, mode, bytes)
  local size = mode == "ab" and files.size(path) or 0
  local file, problem = io.open(path, mode)
  if not file then error("can't write " .. tostring(problem), 0) end
  local written, write_problem = file:write(bytes)
  local closed, close_problem = file:close()
  if not (written and closed) then
    pcall(files.truncate, path, size) -- half a line would spoil the next one too
    fail("can't write %s: %s", path, write_problem or close_problem)
  end
end

---Writes in place, unlike files.write.
---@param path string
---@param mode "ab"|"wb"
---@param bytes string
function log.write(path, mode, bytes) disk.with_room(write, path, mode, bytes) end

return log
