---@meta qhost.native.ranks
local ranks = {}

---@return integer size
---@return integer rank
---@return integer local_rank
function ranks.place() end

---How the ranks are connected, once they have loaded a model.
---@return string
function ranks.describe() end

---Makes this process rank 0 of `size` on this node.
---@param size integer
---@param device? "cpu"|"cuda"
function ranks.launch(size, device) end

---On rank 0: has every rank act on the message, and waits for them. Raises the first rank's error.
---@param act fun(message: string): ...
---@param message string
---@return any ... what `act` returned here
function ranks.call(act, message) end

---On the other ranks: acts on each message, until the job is over.
---@param act fun(message: string): ...
function ranks.serve(act) end

return ranks
