-- What typed code prints, as text that can't drive a terminal.
local inspect = require "qhost.inspect"

local output = {}

---@param convert fun(value: any): string
---@param separator string
---@param ... any
---@return string
local function join(convert, separator, ...)
  local texts = {}
  for i = 1, select("#", ...) do
    texts[i] = convert((select(i, ...)))
  end
  return inspect.plain(table.concat(texts, separator))
end

---The line that shows an expression's values; empty when it has none.
---@param ... any
---@return string
function output.results(...) return select("#", ...) > 0 and join(inspect.format, "\t", ...) .. "\n" or "" end

---Replacements for `print` and `io.write`.
---@param write fun(text: string)
---@return function print
---@return function io_write
function output.printers(write)
  local io_write = io.write
  return function(...) write(join(tostring, "\t", inspect.printable(...)) .. "\n") end, function(...)
    if io.output() ~= io.stdout then return io_write(...) end
    write(join(tostring, "", ...))
    return io_write()
  end
end

return output
