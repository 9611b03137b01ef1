---@meta qhost.native.editor
local editor = {}

---@class qhost.Editor
local Editor = {}

---@param prompt string
---@return string? line nil after Ctrl-C or at the end of input
---@return boolean? interrupted whether it was Ctrl-C
function Editor:read(prompt) end

function Editor:close() end

---@param history_path? string
---@return qhost.Editor? editor nil unless stdin and stdout are a terminal
function editor.open(history_path) end

return editor
