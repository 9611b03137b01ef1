-- The experts that a server routed each token to, as a sequence's `routes`.
local fail = require "qhost.fail"
local native = require "qhost.native.routes"

local routes = {}

local NPY_WIDTHS = { ["|u1"] = 1, ["<u2"] = 2, ["<i2"] = 2, ["<i4"] = 4, ["<i8"] = 8 }

---@param bytes string a NumPy .npy file
---@return string integers
---@return integer width the bytes of one
function routes.unwrap_npy(bytes)
  local major, _, low, high = bytes:byte(7, 10)
  if not (bytes:find "^\147NUMPY" and high) then fail "they aren't a .npy array" end
  local header_end = (major == 1 and 10 or 12) + low + 256 * high
  local header = bytes:sub(11, header_end)
  local width = NPY_WIDTHS[header:match "'descr': '(.-)'"]
  if not (width and header:find "'fortran_order': False") then
    fail "they aren't little-endian integers in row order"
  end
  return bytes:sub(header_end + 1), width
end

---@param handle qhost.ModelHandle
---@param encoded string base64
---@param unwrap? fun(bytes: string): string, integer by default the bytes are bare 32-bit integers
---@param length integer of the prompt and the completion
---@return string[] routes for all but the last token, which never went through the model
function routes.decode(handle, encoded, unwrap, length)
  local bytes, width = native.decode_base64(encoded), 4
  if unwrap then
    bytes, width = unwrap(bytes)
  end
  local token_bytes = native.size(handle) * width
  local count = #bytes / token_bytes
  if count ~= length - 1 and count ~= length then -- SGLang may add a row
    fail("they cover %g tokens of this model, not %d", count, length - 1)
  end
  return native.split(handle, bytes:sub(1, (length - 1) * token_bytes), width)
end

return routes
