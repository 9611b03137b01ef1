-- Keeps the files that the recipe required in the run's folder, where its copy finds them too.
local files = require "qhost.files"
local launch = require "qhost.launch"

---@param context qhost.RunContext
---@return qhost.Callback
return function(context)
  local copied = {}
  local function copy_new()
    for name, module in pairs(launch.modules) do
      if not copied[name] then
        local path = context.folder .. "/recipe_modules/" .. module.file
        files.make_folder(path:match "^(.*)/")
        files.write(path, module.source)
        copied[name] = true
      end
    end
  end
  copy_new()
  return { between_steps = copy_new, finished = copy_new }
end
