-- Choosing a model's modules by name, for an adapter or for quantizing.
local fail = require "qhost.fail"
local options = require "qhost.options"

local modules = {}

local MLP = { mlp = true, shared_expert = true, expert = true }
local GROUPS = {
  mlp = MLP,
  attention = { attention = true },
  all = { attention = true, mlp = true, shared_expert = true, expert = true },
}

---@param all qhost.Module[]
---@param matches fun(module: qhost.Module): boolean?
---@return integer[] numbers
local function filter(all, matches)
  local numbers = {}
  for number, module in ipairs(all) do
    if GROUPS.all[module.role] and matches(module) then numbers[#numbers + 1] = number end
  end
  return numbers
end

---@param module qhost.Module
---@param name string a group, or whole words of a module's dotted name
---@return boolean?
local function has_name(module, name)
  if GROUPS[name] then return GROUPS[name][module.role] end
  return ("." .. module.parent .. module.leaf .. "."):find("." .. name .. ".", 1, true) ~= nil
end

---@param all qhost.Module[]
---@return table<string, boolean>
local function known_names(all)
  local known = { mlp = true, attention = true, all = true }
  for _, number in ipairs(filter(all, function() return true end)) do
    for word in (all[number].parent .. all[number].leaf):gmatch "%a[^.]*" do
      known[word] = true
    end
  end
  return known
end

---The modules that any of the names matches. Each name must match one.
---@param caller string names the option in messages
---@param all qhost.Module[]
---@param names string|string[] a list, or one string with commas between the names
---@return integer[] numbers
function modules.choose(caller, all, names)
  if type(names) == "string" then
    local text = names
    names = {}
    for name in text:gmatch "[^,%s]+" do
      names[#names + 1] = name
    end
  end
  if #names == 0 then error(caller .. " names no module", 0) end
  local chosen = {}
  for _, name in ipairs(names) do
    local numbers = filter(all, function(module) return type(name) == "string" and has_name(module, name) end)
    if #numbers == 0 then
      local hint = options.suggest(name, known_names(all))
      fail("%s: '%s' matches no attention or MLP module%s", caller, tostring(name), hint)
    end
    for _, number in ipairs(numbers) do
      chosen[all[number]] = true
    end
  end
  return filter(all, function(module) return chosen[module] end)
end

---The named modules, or by default a mixture's routed experts and a dense model's MLPs.
---@param caller string
---@param all qhost.Module[]
---@param names? string|string[]
---@return integer[] numbers
function modules.to_quantize(caller, all, names)
  if names then return modules.choose(caller, all, names) end
  local experts = filter(all, function(module) return module.role == "expert" end)
  return #experts > 0 and experts or modules.choose(caller, all, "mlp")
end

---@param module qhost.Module
---@return boolean
function modules.takes_adapter(module) return GROUPS.all[module.role] or false end

---@param module qhost.Module
---@param matrix integer an expert, from 0
---@return string
function modules.full_name(module, matrix)
  return module.parent .. (module.role == "expert" and matrix .. "." or "") .. module.leaf
end

---Adds the checkpoint's names for a module to `names`: one, or one for each expert.
---@param names string[]
---@param module qhost.Module
function modules.add_full_names(names, module)
  for matrix = 0, module.matrices - 1 do
    names[#names + 1] = modules.full_name(module, matrix)
  end
end

return modules
