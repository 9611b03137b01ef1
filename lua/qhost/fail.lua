---Raises a formatted error, without the library's file and line, which would mean nothing to the user.
---@param format string
---@param ... any
return function(format, ...) error(format:format(...), 0) end
