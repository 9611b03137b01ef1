---@meta qhost.native.routes
local routes = {}

---@param text string
---@param count integer of the first bytes, which it must have
---@return string bytes
function routes.decode_base64(text, count) end

---The entries of one token's route: layers times experts a token. 0 for a model with no experts.
---@param model qhost.ModelHandle it needs no weights
---@return integer
function routes.size(model) end

---Checks each token's route, and packs it as a sequence's `routes` holds it.
---@param model qhost.ModelHandle it needs no weights
---@param text string base64 of a header and then little-endian integers, [tokens, layers, top_k]
---@param header integer its bytes
---@param width integer the bytes of an integer
---@param tokens integer how many to read
---@return string[]
function routes.split(model, text, header, width, tokens) end

return routes
