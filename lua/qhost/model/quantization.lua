-- What a checkpoint's configs say of its quantization. Loading goes by the tensors themselves, so this is for
-- refusing and planning before there are any.
local fail = require "qhost.fail"
local json = require "qhost.json"
local model_config = require "qhost.model.config"
local modules = require "qhost.model.modules"
local tables = require "qhost.tables"
local wrapper = require "qhost.model.wrapper"

local quantization = {}

---@alias qhost.StoredFormat "nvfp4"|"fp8"

---@class qhost.Quantization
---@field fp8_block? { rows: integer, cols: integer }
---@field has_nvfp4? boolean
---@field format_of fun(name: string, is_usual: boolean): qhost.StoredFormat? is_usual: attention or an MLP

local MAX_CHOICES = 3 -- in one expression, since each multiplies the work

---Matches a glob without backtracking, which would take exponential time with many stars.
---@param name string
---@param glob string
---@return boolean
local function matches(name, glob)
  local rest = "\n" .. name .. "\n"
  for piece in ("\n" .. glob .. "\n"):gmatch "[^*]+" do
    local _, last = rest:find(piece, 1, true)
    if not last then return false end
    rest = rest:sub(last + 1)
  end
  return true
end

---Adds the globs for one of compressed-tensors' expressions, as far as it uses `.*`, `\d+`, `\.`, `$` and `(a|b)`.
---@param globs string[]
---@param expression string
---@param choices integer that may still be expanded
local function add_expression(globs, expression, choices)
  local first, last = expression:find "%([^()]*%)"
  if not first or choices == 0 then
    local glob = expression:gsub("^%^", ""):gsub("%.%*", "*"):gsub("\\d%+", "*"):gsub("\\%.", ".")
    globs[#globs + 1] = glob:sub(-1) == "$" and glob:sub(1, -2) or glob .. "*"
    return
  end
  for choice in expression:sub(first + 1, last - 1):sub(1, 200):gmatch "[^|]+" do
    add_expression(globs, expression:sub(1, first - 1) .. choice .. expression:sub(last + 1), choices - 1)
  end
end

---The entry for a module's name, or else for the nearest module that holds it.
---@param entries table<string, any>
---@param name string?
---@return any
local function look_up(entries, name)
  while name and entries[name] == nil do
    name = name:match "^(.*)%."
  end
  return name and entries[name]
end

---@param patterns any[] names, globs or "re:" expressions
---@return fun(name: string): boolean
local function matcher(patterns)
  local names, globs = {}, {}
  for _, pattern in ipairs(patterns) do
    pattern = wrapper.current_name(tostring(pattern))
    if pattern:sub(1, 3) == "re:" then
      add_expression(globs, pattern:sub(4), MAX_CHOICES)
    elseif pattern:find("*", 1, true) then
      globs[#globs + 1] = pattern
    else
      names[pattern] = true
    end
  end
  return function(name)
    for _, glob in ipairs(globs) do
      if matches(name, glob) then return true end
    end
    return look_up(names, name) or false
  end
end

---@param given qhost.ModelConfig
---@param key string
---@return { rows: integer, cols: integer }?
local function block_size(given, key)
  if not given[key] then return nil end
  local sizes = given:list(key)
  local block = model_config.new { [key .. "[0]"] = sizes[1], [key .. "[1]"] = sizes[2] }
  return { rows = block:integer(key .. "[0]"), cols = block:integer(key .. "[1]") }
end

---@param algorithm string
---@return qhost.StoredFormat
local function modelopt_format(algorithm)
  if algorithm:find "NVFP4" then return "nvfp4" end
  if algorithm:find "^FP8" then return "fp8" end
  fail("quant_algo '%s' isn't supported, only NVFP4, FP8 and MIXED_PRECISION of those", algorithm)
end

---@type table<string, fun(given: qhost.ModelConfig): qhost.Quantization>
local METHODS = {}

function METHODS.modelopt(given)
  local algorithm = given:text("quant_algo", "NVFP4")
  if algorithm ~= "MIXED_PRECISION" then
    local format, is_ignored =
      modelopt_format(algorithm), matcher(given:list(given.ignore and "ignore" or "exclude_modules"))
    return {
      has_nvfp4 = format == "nvfp4",
      format_of = function(name, is_usual) return is_usual and not is_ignored(name) and format or nil end,
    }
  end
  if not given.quantized_layers then fail "quant_algo is MIXED_PRECISION, but quantized_layers is missing" end
  local layers, algorithms, has_nvfp4 = given:section "quantized_layers", {}, false
  for name in pairs(layers) do
    local own = layers:section(name):text "quant_algo"
    algorithms[wrapper.current_name(name)], has_nvfp4 = own, has_nvfp4 or own:find "NVFP4" ~= nil
  end
  return {
    has_nvfp4 = has_nvfp4,
    format_of = function(name)
      local own = look_up(algorithms, name)
      return own and modelopt_format(own)
    end,
  }
end

function METHODS.fp8(given)
  given:expect("fmt", "e4m3")
  return {
    fp8_block = block_size(given, "weight_block_size"),
    format_of = function(_, is_usual) return is_usual and "fp8" or nil end,
  }
end

---Only stacked experts are MXFP4, and they load as NVFP4.
function METHODS.mxfp4(given)
  local is_ignored = matcher(given:list "modules_to_not_convert")
  return {
    has_nvfp4 = true,
    format_of = function(name) return name:find "%.experts%." and not is_ignored(name) and "nvfp4" or nil end,
  }
end

local PACKINGS = { ["nvfp4-pack-quantized"] = "nvfp4", ["float-quantized"] = "fp8" }

---@param weights qhost.ModelConfig
---@return qhost.StoredFormat
local function compressed_format(weights)
  local kind, bits = weights:text("type", "int"), weights:integer("num_bits", 8)
  if kind == "float" and bits == 8 then return "fp8" end
  if kind == "float" and bits == 4 and weights:integer("group_size", 16) == 16 then return "nvfp4" end
  fail("compressed-tensors' %d-bit %s weights aren't supported, only NVFP4 and FP8", bits, kind)
end

METHODS["compressed-tensors"] = function(given)
  local packing, groups = given:text("format", "nvfp4-pack-quantized"), given:section "config_groups"
  if not (PACKINGS[packing] or packing == "mixed-precision" or packing == "naive-quantized") then
    fail("format '%s' isn't supported, only NVFP4 and FP8", packing)
  end
  local result, usual, rules = { has_nvfp4 = PACKINGS[packing] == "nvfp4" }, PACKINGS[packing], {}
  for _, key in ipairs(json.keys(groups)) do
    local group = groups:section(key)
    local weights, is_target = group:section "weights", matcher(group:list "targets")
    local format = compressed_format(weights)
    result.has_nvfp4 = result.has_nvfp4 or format == "nvfp4"
    result.fp8_block = result.fp8_block or block_size(weights, "block_structure")
    usual = is_target "Linear" and format or usual
    rules[#rules + 1] = { is_target = is_target, format = format }
  end
  local is_ignored = matcher(given:list "ignore")
  function result.format_of(name, is_usual)
    if is_ignored(name) then return nil end
    for _, rule in ipairs(rules) do
      if rule.is_target(name) then return rule.format end
    end
    return is_usual and usual or nil
  end
  return result
end

---NVIDIA's older checkpoints say it only in this file.
---@param folder string
---@return qhost.ModelConfig?
local function read_modelopt_file(folder)
  local whole = model_config.new(json.read_object(folder .. "/hf_quant_config.json"))
  local given = whole.quantization and whole:section "quantization" or whole
  return given.quant_algo and given or nil -- without one, only the cache is quantized
end

---@param folder? string
---@param config qhost.ModelConfig
---@return qhost.Quantization
function quantization.read(folder, config)
  local given = config:section "quantization_config"
  local method = given:text("quant_method", "modelopt"):gsub("^modelopt_.*", "modelopt")
  if not METHODS[method] then
    fail(
      "quant_method '%s' isn't supported, only 'modelopt', 'compressed-tensors', 'fp8' and 'mxfp4'",
      method
    )
  end
  if folder and method == "modelopt" then given:default(read_modelopt_file(folder) or {}) end
  return next(given) and METHODS[method](given) or { format_of = function() end }
end

---The modules that will be NVFP4 once the model has loaded: those stored so, and the `chosen` ones. The others
---are bf16 on a GPU, since FP8 is widened as it loads.
---@param stored qhost.Quantization
---@param all qhost.Module[]
---@param chosen integer[] module numbers
---@return integer[] numbers
---@return integer widened how many are FP8 in the files
function quantization.nvfp4_modules(stored, all, chosen)
  local is_chosen, numbers, widened = tables.set(chosen), {}, 0
  for number, module in ipairs(all) do
    local format = stored.format_of(modules.full_name(module, 0), modules.takes_adapter(module))
    if format == "nvfp4" or is_chosen[number] then
      numbers[#numbers + 1] = number
    elseif format then
      widened = widened + 1
    end
  end
  return numbers, widened
end

return quantization
