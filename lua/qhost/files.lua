-- Files and folders. Each function raises an error that names the path; lua/types/files.lua describes them.
return require "qhost.native.files"
