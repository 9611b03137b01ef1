-- What typed code needs, in the REPL and in an attached session alike.
local globals = require "qhost.script.globals"

local typed = {}

---Compiles `source` as an expression, or else as statements.
---@param source string
---@param chunk_name string
---@return function chunk
---@return boolean is_expression
function typed.compile(source, chunk_name)
  local expression = loadstring("return " .. source, chunk_name)
  if expression then
    -- Through select, since a tail call would drop the typed line from an error's position.
    return loadstring("return select(1, " .. source .. ")", chunk_name) or expression, true
  end
  local statements, message = loadstring(source, chunk_name)
  if not statements then error(message, 0) end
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
