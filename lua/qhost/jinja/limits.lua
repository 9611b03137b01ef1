-- A template comes with a checkpoint, so it may be hostile. These bound its time and memory, and give each
-- of its errors a line.
local fail = require "qhost.fail"

local limits = {
  SOURCE_BYTES = 2 ^ 20,
  STEPS = 2e7, -- a step is about one operation, one item of a list, or BYTES_PER_STEP bytes of text
  DEPTH = 100, -- of syntax, of macro calls and of data
  TEXT_BYTES = 2 ^ 25, -- of the output, and of any string

  line = 1, -- the one being read or run
}

local BYTES_PER_STEP = 16
local steps, depth = 0, 0

---@param count number
function limits.spend(count)
  steps = steps + count
  if steps > limits.STEPS then fail("the template takes more than %d steps", limits.STEPS) end
end

---Accounts for a string that is about to be made or scanned.
---@param size number
function limits.spend_text(size)
  if size > limits.TEXT_BYTES then fail("the text is longer than %d bytes", limits.TEXT_BYTES) end
  limits.spend(size / BYTES_PER_STEP)
end

---Wraps a recursive function of one result, so that each call costs a step and counts towards the depth.
---@generic F: function
---@param body F
---@return F
function limits.nested(body)
  return function(...)
    depth = depth + 1
    if depth > limits.DEPTH then fail("nested more than %d deep", limits.DEPTH) end
    limits.spend(1)
    local result = body(...)
    depth = depth - 1
    return result
  end
end

---Calls `body` with a fresh budget. An error is raised again as "NAME:LINE: message".
---@generic T
---@param name string
---@param body fun(): T
---@return T
function limits.run(name, body)
  steps, depth, limits.line = 0, 0, 1
  local ok, result = pcall(body)
  if ok then return result end
  -- The message may quote the template, which must not send escape codes to a terminal.
  local message = tostring(result):sub(1, 1000):gsub("%c", " "):gsub("\194[\128-\159]", " ")
  fail("%s:%d: %s", name, limits.line, message)
end

return limits
