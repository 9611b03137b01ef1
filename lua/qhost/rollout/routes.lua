-- The experts that a server routed each token to, as a sequence's `routes`.
local fail = require "qhost.fail"
local native = require "qhost.native.routes"

local routes = {}

local NPY_WIDTHS = { ["|u1"] = 1, ["<u2"] = 2, ["<i2"] = 2, ["<i4"] = 4, ["<i8"] = 8 }
local NPY_OPENING = 10 -- bytes, up to the header's length

---@param encoded string base64
---@return integer
local function decoded_size(encoded)
  if #encoded % 4 ~= 0 then fail "they aren't base64" end
  return #encoded / 4 * 3 - #encoded:sub(-2):match "=*$"
end

---@alias qhost.rollout.RoutesLayout fun(encoded: string): integer, integer the bytes of a header, and of an integer

---Of a NumPy .npy file.
---@type qhost.rollout.RoutesLayout
function routes.npy_layout(encoded)
  local function first(count) return native.decode_base64(encoded, math.min(count, decoded_size(encoded))) end
  local opening = first(NPY_OPENING)
  local major, _, low, high = opening:byte(7, 10)
  if not (opening:find "^\147NUMPY" and high) then fail "they aren't a .npy array" end
  local header = first(NPY_OPENING + (major == 1 and 0 or 2) + low + 256 * high)
  local width = NPY_WIDTHS[header:match "'descr': '(.-)'"]
  if not (width and header:find "'fortran_order': False") then
    fail "they aren't little-endian integers in row order"
  end
  return #header, width
end

---@param handle qhost.ModelHandle
---@param encoded string base64
---@param layout? qhost.rollout.RoutesLayout by default the bytes are bare 32-bit integers
---@param length integer of the prompt and the completion
---@return string[] routes for all but the last token, which never went through the model
function routes.decode(handle, encoded, layout, length)
  local header, width = 0, 4
  if layout then
    header, width = layout(encoded)
  end
  local count = (decoded_size(encoded) - header) / (native.size(handle) * width)
  if count ~= length - 1 and count ~= length then -- SGLang may add a row
    fail("they cover %g tokens of this model, not %d", count, length - 1)
  end
  return native.split(handle, encoded, header, width, length - 1)
end

return routes
