-- The functions that every template can call: Jinja's and transformers'.
local fail = require "qhost.fail"
local format = require "qhost.jinja.format"
local limits = require "qhost.jinja.limits"
local native = require "qhost.native.tokenizer"
local today = require "qhost.today"
local values = require "qhost.jinja.values"

local globals = {}

---@param kind "dict"|"namespace"
---@param arguments qhost.jinja.Arguments
---@return qhost.jinja.Dict
local function new_dict(kind, arguments)
  local dict = values.dict()
  for _, source in ipairs { arguments[1] or values.dict(), arguments.named } do
    for _, entry in ipairs(values.kind(source) == "dict" and values.pairs(source) or values.items(source)) do
      local pair = values.items(entry)
      if #pair ~= 2 then fail("%s takes pairs of a key and a value", kind) end
      values.put(dict, pair[1], pair[2])
    end
  end
  dict.kind = kind
  return dict
end

globals.dict = values.callable(new_dict, "dict")
globals.namespace = values.callable(new_dict, "namespace")

globals.range = values.callable(values.builtin({ "start", "stop", "step" }, function(_, start, stop, step)
  if stop == nil then
    start, stop = 0, start
  end
  start, stop = values.expect(start, "integer"), values.expect(stop, "integer")
  step = values.optional(step, "integer") or 1
  if step == 0 then fail("a range's step is zero") end
  local numbers, count = values.list {}, math.max(math.ceil((stop - start) / step), 0)
  limits.spend(count)
  for i = 1, count do
    numbers[i] = start + (i - 1) * step
  end
  return numbers
end))

globals.raise_exception = values.callable(
  values.builtin(
    { "message" },
    function(_, message) fail("the template refuses this chat: %s", format.text(values.given(message))) end
  )
)

globals.strftime_now = values.callable(values.builtin({ "format" }, function(_, layout)
  limits.spend(#values.expect(layout, "string"))
  local text = layout:gsub("%%%-?[%a%%]", today.format)
  return native.repair(text)
end))

return globals
