---@meta qhost.native.progress
local progress = {}

---One live line in a terminal, and a plain line now and then in a log. Brief work shows nothing.
---@class qhost.Progress
local Progress = {}

---@param done number
---@param note? string in parts with two spaces between them; a narrow terminal drops the last ones
---@param seconds_left? number by default, from the rate since the first update
function Progress:update(done, note, seconds_left) end

function Progress:finish() end

---@param label string
---@param total? number nil when it isn't known
---@return qhost.Progress
function progress.new(label, total) end

---Prints a line on stderr, above the live line. Control characters are shown as '?'.
---@param text string
function progress.say(text) end

---Whether progress is a live line in a terminal.
---@return boolean
function progress.is_live() end

---Erases the live line, if there is one.
function progress.clear() end

return progress
