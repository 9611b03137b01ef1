---@meta qhost.native.routes
local routes = {}

---@param text string
---@return string bytes
function routes.decode_base64(text) end

---The entries of one token's route: layers times experts a token. 0 for a model with no experts.
---@param model qhost.ModelHandle it needs no weights
---@return integer
function routes.size(model) end

---Checks each token's route, and packs it as a sequence's `routes` holds it.
---@param model qhost.ModelHandle it needs no weights
---@param bytes string little-endian integers, [tokens, layers, top_k]
---@param width integer the bytes of one
---@return string[]
function routes.split(model, bytes, width) end

return routes
