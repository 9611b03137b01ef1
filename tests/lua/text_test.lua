local t = require "tests.lua.testing"
local text = require "qhost.text"

t.test("truncate keeps every whole character that fits", function()
  local cuts = {}
  for size = 0, 8 do
    cuts[size + 1] = text.truncate("aé😀", size)
  end
  t.equal(cuts, { "", "a", "a", "aé", "aé", "aé", "aé", "aé😀", "aé😀" })
end)

t.finish()
