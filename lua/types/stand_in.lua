---@meta qhost.native.stand_in
local stand_in = {}

---What this rank holds of a module.
---@class qhost.ModuleShare
---@field layer integer from 0; -1 outside the layers
---@field matrices integer
---@field rows integer
---@field cols integer
---@field divided boolean false if every rank holds it whole

---@param model qhost.ModelHandle
---@return qhost.ModuleShare[] shares in the order of `model:modules()`
function stand_in.shares(model) end

---@param model qhost.ModelHandle
---@return integer communicators that a real rank would open
---@return integer peers of its all-to-alls
function stand_in.links(model) end

---Routes the first rows of every pass. A row whose first pick is negative picks for itself.
---@param model qhost.ModelHandle
---@param picks string int32 [layers, rows, top_k], of one size in every call
---@param rows integer
function stand_in.force_routes(model, picks, rows) end

---Replaces the indexers' choices wherever one sequence is trained or scored alone.
---@param model qhost.ModelHandle
---@param positions integer[] [layers, rows, top_k], each row's ascending; one with fewer keys is padded with zeros
---@param rows integer
---@param top_k integer
function stand_in.force_selections(model, positions, rows, top_k) end

return stand_in
