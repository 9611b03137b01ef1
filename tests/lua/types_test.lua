-- The language server knows the native modules only through lua/types, so the two must agree.
local t = require "tests.lua.testing"

local function names_of(module)
  local names = {}
  for name in pairs(module) do
    names[name] = true
  end
  return names
end

for module in pairs(package.preload) do
  local name = module:match "^qhost%.native%.(.*)"
  if name then
    t.test(
      module .. " is described",
      function() t.equal(names_of(dofile("lua/types/" .. name .. ".lua")), names_of(require(module))) end
    )
  end
end

t.finish()
