-- Loads a recipe's file.
local files = require "qhost.files"
local globals = require "qhost.cli.globals"

local recipe = {}

---Lets `require "name"` find name.lua beside the recipe, after qhost's own modules.
---@param path string
local function search_beside(path)
  local folder = path:match "^.*/" or "./"
  -- Not through package.path, in which a folder's name can't have a "?" or a ";".
  table.insert(package.loaders, 2, function(name)
    local stem = folder .. name:gsub("%.", "/")
    for _, file in ipairs { stem .. ".lua", stem .. "/init.lua" } do
      if files.exists(file) then
        local chunk, message = loadfile(file, "t")
        return chunk or error(message, 0)
      end
    end
    return ("\n\tno file '%s.lua'"):format(stem)
  end)
end

---False when nothing in `source` can lead to q.config, which is otherwise known only by running it.
---@param source string
---@return boolean
local function may_have_settings(source)
  local rest = source:gsub("require%s*%(?%s*[\"']qhost", "")
  for _, word in ipairs { "config", "require", "dofile", "loadfile" } do
    if rest:find(word, 1, true) then return true end
  end
  return false
end

---@param path string
---@param keep_locals? boolean whether its top-level locals should become globals, for the REPL
---@return function chunk
---@return boolean may_have_settings
function recipe.load(path, keep_locals)
  local source, chunk_name = files.read(path), "@" .. path
  if source:find "^\27" or source:find "%z" then error(path .. " is not Lua source in UTF-8", 0) end
  local chunk, message = loadstring(source, chunk_name)
  if not chunk then error(message, 0) end
  search_beside(path)
  return keep_locals and globals.compile_keeping_locals(source, chunk_name) or chunk,
    may_have_settings(source)
end

return recipe
