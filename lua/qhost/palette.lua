-- The colours of charts, which stay apart for colour-blind readers too.
local palette = { ALARM = "#cf222e" }

local COLOURS = { "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#555555" }

palette.SIZE = #COLOURS

---@param index integer from 1; the colours repeat
---@return string
function palette.colour(index) return COLOURS[(index - 1) % #COLOURS + 1] end

return palette
