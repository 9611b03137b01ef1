local fail = require "qhost.fail"

---As pcall, but Ctrl-C in the REPL isn't caught.
---@param work function
---@param ... any
---@return boolean ok
---@return any result the first, or the error
return function(work, ...)
  local ok, result = pcall(work, ...)
  if not ok and tostring(result):find "interrupted$" then fail "interrupted" end
  return ok, result
end
