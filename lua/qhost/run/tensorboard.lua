-- A callback that mirrors metrics.jsonl as TensorBoard event files. Each start of a run begins a new one, and
-- cuts the earlier ones back to its checkpoint, so that a reader finds each step once.
local bit = require "bit"
local clock = require("qhost.native.system").clock
local dispensable = require "qhost.run.dispensable"
local files = require "qhost.files"
local log = require "qhost.log"
local repair_utf8 = require("qhost.native.tokenizer").repair

-- By the time, and the count of the run's starts: a reader expects a later file to sort later.
local NAME, NAME_PATTERN = "events.out.tfevents.%d.qhost.%05d", "^events%.out%.tfevents%.(%d+)%.qhost%.(%d+)$"
local HEADER_BYTES, STEP_POSITION = 12, 11 -- of a record, and in an Event as written here

local CRC_32C = {}
for byte = 0, 255 do
  local crc = byte
  for _ = 1, 8 do
    crc = bit.bxor(bit.rshift(crc, 1), crc % 2 * 0x82F63B78)
  end
  CRC_32C[byte] = crc
end

---@param value number taken modulo 2^32
---@return string little-endian
local function uint32(value)
  local band, shift = bit.band, bit.rshift
  return string.char(
    band(value, 255),
    band(shift(value, 8), 255),
    band(shift(value, 16), 255),
    shift(value, 24)
  )
end

---@param bytes string
---@return string
local function masked_crc(bytes)
  local crc = -1
  for i = 1, #bytes do
    crc = bit.bxor(bit.rshift(crc, 8), CRC_32C[bit.band(bit.bxor(crc, bytes:byte(i)), 255)])
  end
  return uint32(bit.ror(bit.bnot(crc), 15) + 0xA282EAD8)
end

---@param value number finite; beyond a float's range, it becomes infinite
---@return string
local function float32(value)
  local size = math.abs(value)
  local exponent = size == 0 and -125 or math.max(select(2, math.frexp(size)), -125)
  local mantissa = math.ldexp(size, 24 - exponent) + 2 ^ 52 - 2 ^ 52 -- rounds to even
  local bits = (exponent + 125) * 2 ^ 23 + mantissa
  return uint32(math.min(bits, 0x7F800000) + (value < 0 and 2 ^ 31 or 0))
end

---@param value number positive
---@return string
local function float64(value)
  local fraction, exponent = math.frexp(value)
  local mantissa = (2 * fraction - 1) * 2 ^ 52
  return uint32(mantissa % 2 ^ 32) .. uint32((exponent + 1022) * 2 ^ 20 + math.floor(mantissa / 2 ^ 32))
end

---@param value integer
---@return string
local function varint(value)
  if value < 128 then return string.char(value) end
  return string.char(value % 128 + 128) .. varint(math.floor(value / 128))
end

---A protobuf field that holds a string or a message.
---@param number integer
---@param bytes string
---@return string
local function field(number, bytes) return string.char(8 * number + 2) .. varint(#bytes) .. bytes end

---@param payload string
---@return string record
local function framed(payload)
  local length = uint32(#payload) .. uint32(0)
  return length .. masked_crc(length) .. payload .. masked_crc(payload)
end

---@param time number
---@param step integer
---@param content string
---@return string record
local function event(time, step, content)
  return framed("\x09" .. float64(time) .. "\x10" .. varint(step) .. content)
end

local FILE_VERSION = field(3, "brain.Event:2")
local SESSION_START = field(7, "\x08\x01") -- makes a reader that is already running forget the steps from here on

---@param time number
---@param metrics table<string, any>
---@return string
local function scalars(time, metrics)
  local values = {}
  log.each_number(
    metrics,
    function(name, value)
      values[#values + 1] = field(1, field(1, repair_utf8(name)) .. "\x15" .. float32(value))
    end
  )
  return event(time, metrics.step, field(5, table.concat(values)))
end

---@param bytes string
---@param at integer
---@return integer value, integer next
local function read_varint(bytes, at)
  local byte = bytes:byte(at) or 0
  if byte < 128 then return byte, at + 1 end
  local rest, after = read_varint(bytes, at + 1)
  return byte - 128 + 128 * rest, after
end

---Cuts one of our files short before the first event that is torn, or later than `last_step`.
---@param path string
---@param last_step integer
---@return integer step of the last scalars that are left, or 0
local function rewind(path, last_step)
  local bytes, kept, covered = files.read(path), 0, 0
  while kept + HEADER_BYTES < #bytes do
    local a, b, c, d = bytes:byte(kept + 1, kept + 4)
    local start = kept + HEADER_BYTES
    local ending = start + a + 2 ^ 8 * b + 2 ^ 16 * c + 2 ^ 24 * d
    local payload = bytes:sub(start + 1, math.min(ending, #bytes))
    local whole = framed(payload)
    if bytes:sub(kept + 1, kept + #whole) ~= whole then break end
    local step, content = read_varint(payload, STEP_POSITION)
    if step > last_step then break end
    kept, covered = kept + #whole, payload:sub(content, content) == "\x2a" and step or covered
  end
  if kept < #bytes then files.truncate(path, kept) end
  return covered
end

---Begins this start's file, with the steps that are done and that no earlier file has.
---@param folder string
---@param last_step integer
---@return string path
local function begin_file(folder, last_step)
  local now, time, starts, covered = os.time(), os.time(), 0, 0
  for _, name in ipairs(files.list(folder)) do
    local its_time, its_start = name:match(NAME_PATTERN)
    if its_time then
      time, starts = math.max(time, math.floor(its_time)), math.floor(its_start)
      covered = math.max(covered, rewind(folder .. "/" .. name, last_step))
    end
  end
  local path = folder .. "/" .. NAME:format(time, starts + 1)
  log.write(path, "wb", event(now, 0, FILE_VERSION) .. event(now, covered + 1, SESSION_START))
  if covered == last_step then return path end
  log.read(folder .. "/metrics.jsonl", function(metrics)
    if log.is_step(metrics.step) and metrics.step > covered then
      log.write(path, "ab", scalars(now, metrics))
    end
  end)
  return path
end

return dispensable("its TensorBoard events", function(context)
  local path, epoch = begin_file(context.folder, context.resumed_after), os.time() - clock()
  return { step_recorded = function(metrics) log.write(path, "ab", scalars(epoch + clock(), metrics)) end }
end)
