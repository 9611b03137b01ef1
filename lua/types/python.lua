---@meta qhost.native.python
local python = {}

---The modules of python/, by name.
---@type table<string, string>
python.sources = {}

---An interpreter, as host/io/child.h starts it.
---@class qhost.PythonProcess
local Process = {}

---@param bytes string
---@param skipped integer those that were sent before
---@return integer count how many more were sent
function Process:send(bytes, skipped) end

---@return string? bytes some of those that have arrived, if any have
function Process:receive() end

---@return string? how such as "with status 1"; nil while it runs
function Process:ending() end

---Where its threads are, or where they were when it crashed.
---@return string
function Process:tracebacks() end

---Ends it at once, with what it has started.
function Process:kill() end

---Gives it a moment to end by itself, and kills it.
function Process:close() end

---@param interpreter string
---@param code string
---@return qhost.PythonProcess
function python.start(interpreter, code) end

---Waits until a reader has sent something, a writer can be sent more, a signal comes, or the time is up.
---@param readers qhost.PythonProcess[]
---@param writers qhost.PythonProcess[]
---@param seconds number
function python.wait(readers, writers, seconds) end

return python
