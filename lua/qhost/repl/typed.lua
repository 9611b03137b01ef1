-- What typed code needs, in the REPL and in an attached session alike.
local globals = require "qhost.script.globals"
local hints = require "qhost.hints"

local typed = {}

---Compiles `source` as an expression, or else as statements.
---@param source string
---@param chunk_name string
---@return function chunk
---@return boolean is_expression
function typed.compile(source, chunk_name)
  if loadstring("return " .. source, chunk_name) then
    -- Through select, since a tail call would drop the typed line from an error's position.
    local through_select = "return select(1, " .. source .. ")"
    return hints.compile(loadstring(through_select) and through_select or "return " .. source, chunk_name),
      true
  end
  local statements = hints.compile(source, chunk_name)
  return globals.compile_keeping_locals(source, chunk_name) or statements, false
end

---The function that a session offers as `help`.
---@param overview string what it prints without an argument
---@return fun(value?: any)
function typed.helper(overview)
  return function(...)
    if select("#", ...) == 0 then return print(overview) end
    io.write(require("qhost.repl.help").describe((...)), "\n")
  end
end

return typed
