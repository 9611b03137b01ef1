---@meta qhost.native.editor
local editor = {}

---@class qhost.Editor
local Editor = {}

---@param prompt string
---@param complete fun(before_cursor: string): string, string for Tab: text to insert, or else lines to show
---@return string? line nil after Ctrl-C or at the end of input
---@return boolean? interrupted whether it was Ctrl-C
function Editor:read(prompt, complete) end

function Editor:close() end

---@param history_path? string
---@return qhost.Editor? editor nil unless stdin and stdout are a terminal
function editor.open(history_path) end

---Whether stdout is a terminal.
---@return boolean
function editor.shows_output() end

return editor
