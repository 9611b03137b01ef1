local t = require "tests.lua.testing"

local now = 0
require("qhost.native.system").clock = function() return now end
package.loaded["qhost.phases"] = nil
local phases = require "qhost.phases"

t.test("a phase inside another counts once, and one that never stops not at all", function()
  local stop_earlier = phases.start "optimizer"
  now = now + 100
  stop_earlier()
  local since = phases.watch()
  local stop_outer = phases.start "backward"
  phases.start "sampling"
  now = now + 1
  local stop_inner = phases.start "scoring"
  now = now + 2
  t.equal({ stop_inner("a", "b") }, { "a", "b" })
  now = now + 4
  stop_outer()
  t.equal(since(), { backward = 5, scoring = 2 })
end)

t.finish()
