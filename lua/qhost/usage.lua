-- Mistakes on the command line. They exit with status 2, and have no traceback.
local usage = {}

local UsageError = { __tostring = function(self) return self.message end }

---@param format string
---@param ... any
function usage.fail(format, ...) error(setmetatable({ message = format:format(...) }, UsageError)) end

---@param value any what was raised
---@return boolean
function usage.is_error(value) return getmetatable(value) == UsageError end

---@param text string a flag's value
---@return string[]
function usage.split_at_commas(text)
  local items = {}
  for item in (text .. ","):gmatch "%s*(.-)%s*," do
    items[#items + 1] = item
  end
  return items
end

return usage
