-- Progress and remarks on stderr. lua/types/progress.lua describes them.
local native = require "qhost.native.progress"

local progress = { new = native.new, say = native.say, is_live = native.is_live, clear = native.clear }

---@param format string
---@param ... any
function progress.sayf(format, ...) progress.say(format:format(...)) end

return progress
