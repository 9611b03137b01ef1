---@meta qhost.native.progress
local progress = {}

---One live line in a terminal, and a plain line now and then in a log. Brief work shows nothing.
---@class qhost.Progress
local Progress = {}

---@param done number
---@param note? string
function Progress:update(done, note) end

function Progress:finish() end

---@param label string
---@param total? number nil when it isn't known
---@return qhost.Progress
function progress.new(label, total) end

---Prints a line on stderr, above the live line. Control characters are shown as '?'.
---@param text string
function progress.say(text) end

---Erases the live line, if there is one.
function progress.clear() end

return progress
