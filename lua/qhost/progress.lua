-- Progress and remarks on stderr. lua/types/progress.lua describes them.
local native = require "qhost.native.progress"

return { new = native.new, say = native.say, is_live = native.is_live }
