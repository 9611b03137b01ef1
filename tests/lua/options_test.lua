local options = require "qhost.options"
local t = require "tests.lua.testing"

local schema = {
  lr = { type = "number", min = 0, required = true },
  steps = { type = "integer", default = 10 },
  optimizer = { type = "string", choices = { "adamw", "sgd" }, default = "adamw" },
}

t.test(
  "defaults fill the gaps",
  function() t.equal(options.check("f", { lr = 1 }, schema), { lr = 1, steps = 10, optimizer = "adamw" }) end
)

t.test("each fault is named", function()
  t.raises("f: unknown option 'setps' (did you mean 'steps'?)", options.check, "f", { setps = 1 }, schema)
  t.raises("'lr' is required", options.check, "f", nil, schema)
  t.raises("'lr' must be at least 0, got -1", options.check, "f", { lr = -1 }, schema)
  t.raises("'lr' must be a number", options.check, "f", { lr = 0 / 0 }, schema)
  t.raises("'steps' must be of type integer, got 1.5", options.check, "f", { lr = 1, steps = 1.5 }, schema)
  t.raises("one of adamw, sgd", options.check, "f", { lr = 1, optimizer = "adam" }, schema)
  t.raises("options must be a table", options.check, "f", 3, schema)
end)

t.finish()
