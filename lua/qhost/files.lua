-- Files and folders. Each function raises an error that names the path; lua/types/files.lua describes them.
local disk = require "qhost.disk"
local files = require "qhost.native.files"

for _, name in ipairs { "write", "make_folder" } do
  local write = files[name]
  files[name] = function(...) disk.with_room(write, ...) end
end

return files
