-- Parses the command line. Flags may stand anywhere before a "--".
local commands = require "qhost.cli.commands"
local files = require "qhost.files"
local options = require "qhost.options"
local tables = require "qhost.tables"
local usage = require "qhost.usage"

---@class qhost.Arguments
---@field words string[] what is neither a flag nor an override: the recipe, or a command and its operands
---@field overrides table<string, string>
---@field code string[] each -e
---@field device? "cpu"|"cuda"
---@field kernels? "auto"|"portable"
---@field ranks? integer
---@field parallel? table<string, integer>
---@field flags table<string, any> those that belong to a command, by their names
---@field interactive? boolean
---@field help? boolean
---@field version? boolean

local arguments = {}

local MAX_RANKS = 4096

---@param name string
---@param text string
---@return integer
local function parse_size(name, text)
  local size = tonumber(text:match "^%d+$" or "0") --[[@as integer]]
  if size == 0 then usage.fail("%s must be a positive integer, got '%s'", name, text) end
  if size > MAX_RANKS then usage.fail("%s must be at most %d, got %s", name, MAX_RANKS, text) end
  return size
end

---@param text string
---@return table<string, integer>
local function parse_parallel(text)
  local groups, sizes = { tp = true, ep = true, etp = true, kv = true }, {}
  for _, item in ipairs(usage.split_at_commas(text)) do
    local group, size = item:match "^(%w+)%s*=%s*(.*)$"
    if not group then usage.fail("--parallel takes sizes such as tp=4,ep=4,etp=2, got '%s'", text) end
    if not groups[group] then
      usage.fail("--parallel has no '%s'%s", group, options.suggest(group, groups))
    end
    if sizes[group] then usage.fail("--parallel gives %s twice", group) end
    sizes[group] = parse_size("--parallel " .. group, size)
  end
  return sizes
end

local SWITCHES = { ["-i"] = "interactive", ["-h"] = "help", ["--help"] = "help", ["--version"] = "version" }

---The flags that take a value.
---@type table<string, fun(parsed: qhost.Arguments, value: string)>
local FLAGS = {
  ["-e"] = function(parsed, code) table.insert(parsed.code, code) end,
  ["--ranks"] = function(parsed, count) parsed.ranks = parse_size("--ranks", count) end,
  ["--parallel"] = function(parsed, sizes) parsed.parallel = parse_parallel(sizes) end,
  ["--device"] = function(parsed, device)
    if device ~= "cpu" and device ~= "cuda" then
      usage.fail("--device must be cpu or cuda, got '%s'", device)
    end
    parsed.device = device
  end,
  ["--kernels"] = function(parsed, kernels)
    if kernels ~= "auto" and kernels ~= "portable" then
      usage.fail("--kernels must be auto or portable, got '%s'", kernels)
    end
    parsed.kernels = kernels
  end,
}

---@type table<string, string[]>
local OWNERS = {} -- the commands that take each flag of their own
for _, name in ipairs(tables.sorted_keys(commands)) do
  for flag in pairs(commands[name].flags or {}) do
    OWNERS[flag] = OWNERS[flag] or {}
    table.insert(OWNERS[flag], name)
  end
end

---@param parsed qhost.Arguments
---@param flag string
---@param rest string[] the arguments that follow, from which a value is taken
local function add_flag(parsed, flag, rest)
  local name, value = flag:match "^(%-%-[^=]+)=(.*)$"
  name = name or flag
  local own = OWNERS[name] and commands[OWNERS[name][1]].flags[name]
  if not (own or SWITCHES[name] or FLAGS[name]) then
    local hint = options.suggest(name, tables.merge(SWITCHES, FLAGS, OWNERS))
    usage.fail("unknown flag '%s'%s; a recipe's settings are written key=value", name, hint)
  end
  if own == true or SWITCHES[name] then
    if value then usage.fail("%s takes no value", name) end
  else
    value = value or table.remove(rest, 1) or usage.fail("%s needs a value", name)
  end
  if own then
    parsed.flags[name] = own == true or own(value)
  elseif SWITCHES[name] then
    parsed[SWITCHES[name]] = true
  else
    FLAGS[name](parsed, value)
  end
end

---@param parsed qhost.Arguments
local function reject_others_flags(parsed)
  local command = commands[parsed.words[1]]
  for _, flag in ipairs(tables.sorted_keys(parsed.flags)) do
    if not (command and command.flags and command.flags[flag]) then
      usage.fail("%s belongs to qhost %s", flag, table.concat(OWNERS[flag], " and qhost "))
    end
  end
end

---@param parsed qhost.Arguments
---@param word string
local function add_word(parsed, word)
  local key, value = word:match "^([%a_][%w_.-]*)=(.*)$"
  local command = commands[parsed.words[1]]
  local is_path = (command and not command.settings) or (#parsed.words == 0 and files.exists(word))
  if key and not is_path then
    parsed.overrides[key] = value
  else
    table.insert(parsed.words, word)
  end
end

---@param given string[]
---@return qhost.Arguments
function arguments.parse(given)
  local parsed, rest, flags_ended =
    { words = {}, overrides = {}, code = {}, flags = {} }, { unpack(given) }, false
  while #rest > 0 do
    local argument = table.remove(rest, 1)
    if flags_ended or not argument:find "^%-" then
      add_word(parsed, argument)
    elseif argument == "--" then
      flags_ended = true
    else
      add_flag(parsed, argument, rest)
    end
  end
  if not (parsed.help or parsed.version) then reject_others_flags(parsed) end
  return parsed
end

return arguments
