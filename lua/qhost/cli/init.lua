-- The qhost command.
local arguments = require "qhost.cli.arguments"
local attach = require "qhost.attach"
local callbacks = require "qhost.run.callbacks"
local commands = require "qhost.cli.commands"
local common_settings = require "qhost.common_settings"
local config = require "qhost.config"
local failure = require "qhost.script.failure"
local files = require "qhost.files"
local funcinfo = require("jit.util").funcinfo
local globals = require "qhost.script.globals"
local help = require "qhost.config.help"
local hints = require "qhost.hints"
local inspect = require "qhost.inspect"
local interrupt = require "qhost.native.interrupt"
local launch = require "qhost.launch"
local progress = require "qhost.progress"
local ranks = require "qhost.ranks"
local recipe = require "qhost.recipe"
local recovery = require "qhost.attach.recovery"
local repl = require "qhost.repl"
local system = require "qhost.native.system"
local tables = require "qhost.tables"
local usage = require "qhost.usage"

local cli = {}

---The oldest LuaJIT, by its timestamp, whose JIT has passed tests/lua/interpreter_test.lua. The JITs in both
---of Debian 12's packages give wrong results without an error.
local SOUND_LUAJIT = 1744318430

local SUMMARY_COLUMN = 48
local HELP = [[
qhost post-trains NVFP4 models with LoRA, from recipes written in Lua.

usage:
  qhost [FLAG ...] RECIPE.lua [key=value ...]   run a recipe; key=value overrides its config
  qhost RECIPE.lua --help                       list the recipe's settings
  qhost [FLAG ...]                              start the REPL
%s
flags:
  -e CODE                      run a string of Lua, before the recipe if there is one
  -i                           enter the REPL afterwards, with the recipe's top-level locals
  --device cpu|cuda            default: cuda where there is one
  --kernels auto|portable      portable: those that every GPU runs, even on Hopper
  --ranks N                    processes on this node, one for each GPU
  --parallel tp=4,ep=4,etp=2   how the model is divided among the ranks
  -h, --help                   show this
  --version                    show the version]]

local function print_help()
  local lines = {}
  for _, name in ipairs(tables.sorted_keys(commands)) do
    local call = ("  qhost %s %s"):format(name, commands[name].usage)
    local gap = #call < SUMMARY_COLUMN - 1 and (" "):rep(SUMMARY_COLUMN - #call)
      or "\n" .. (" "):rep(SUMMARY_COLUMN)
    lines[#lines + 1] = call .. gap .. commands[name].summary .. "\n"
  end
  print(HELP:format(table.concat(lines)))
end

---@param name string
---@param parsed qhost.Arguments
---@return integer? status
local function run_command(name, parsed)
  local command, operands = commands[name], { unpack(parsed.words, 2) }
  local fits = #operands == command.operands or (command.more_operands and #operands > command.operands)
  if not fits or parsed.interactive or #parsed.code > 0 then
    usage.fail("usage: qhost %s %s", name, command.usage)
  end
  launch.overrides = parsed.overrides
  local status = command.run(operands, parsed, command.settings and config(command.settings))
  common_settings.name_unused()
  return status
end

---Makes `print` show tables, and `os.exit` report unused settings. Both clear the progress line first.
local function adapt_standard_library()
  local print, exit = print, os.exit
  rawset(_G, "print", function(...)
    progress.clear()
    print(inspect.printable(...))
  end)
  rawset(os, "exit", function(status, close)
    progress.clear()
    local succeeded = status == nil or status == true or status == 0
    if succeeded and not launch.help and failure.guard(recipe.reject_unused_overrides) ~= 0 then
      status = 2
    end
    exit(status, close)
  end)
  globals.make_strict()
end

---Runs each -e, then the recipe.
---@param parsed qhost.Arguments
local function run_code(parsed)
  for _, code in ipairs(parsed.code) do
    hints.compile(code, globals.COMMAND_LINE)()
  end
  if launch.recipe then
    local chunk, may_have_settings =
      recipe.load(launch.recipe, parsed.interactive and globals.compile_keeping_locals or nil)
    if not (may_have_settings or launch.help) then recipe.reject_unused_overrides() end
    if may_have_settings or not launch.help then chunk() end
  end
  if launch.help then return print(launch.recipe .. " has no settings") end
  recipe.reject_unused_overrides()
end

---@param parsed qhost.Arguments
local function check_recipe_command(parsed)
  local path, extra = parsed.words[1], parsed.words[2]
  if extra and not files.exists(path) and not path:find "[./]" then
    usage.fail("'%s' is neither a recipe nor a command; see qhost --help", path)
  end
  if extra then usage.fail("unexpected argument '%s'; a recipe's settings are written key=value", extra) end
  local key = next(parsed.overrides)
  if key and not path and #parsed.code == 0 then
    usage.fail("%s=%s needs a recipe", key, parsed.overrides[key])
  end
end

---@param parsed qhost.Arguments
---@return integer? status nil for success
local function dispatch(parsed)
  local word = parsed.words[1]
  launch.device, launch.parallel = parsed.device, parsed.parallel
  if parsed.kernels then ranks.mirror("qhost.native.system").setenv("QHOST_KERNELS", parsed.kernels) end
  if parsed.version then return print("qhost " .. system.version) end
  if parsed.help and commands[word] and commands[word].settings then
    return help.show_command(word, commands[word])
  end
  if parsed.help and (word == nil or commands[word]) then return print_help() end
  if commands[word] then return run_command(word, parsed) end

  check_recipe_command(parsed)
  launch.recipe, launch.overrides, launch.help = word and recipe.find(word), parsed.overrides, parsed.help
  launch.interactive = parsed.interactive or (not word and #parsed.code == 0)
  if parsed.ranks and not parsed.help then ranks.launch(parsed.ranks, parsed.device) end
  adapt_standard_library()
  table.insert(callbacks.standard, attach.follow)
  if not word and #parsed.code == 0 then return repl.run(recovery.guard) end
  if not parsed.interactive or parsed.help then
    return recovery.guard(function() run_code(parsed) end)
  end

  -- With -i, the REPL also follows an error or Ctrl-C, so that what was loaded isn't lost.
  interrupt.set_action "raise"
  local status = recovery.guard(
    function() run_code(parsed) end,
    function() globals.keep_locals("@" .. tostring(launch.recipe)) end
  )
  if status == 2 then return status end
  return math.max(repl.run(recovery.guard), status)
end

---No signal can stop a compiled loop, and only a user's may be endless. LuaJIT calls this for every function
---that it parses, however the code was loaded.
---@param prototype function
local function interpret_users_code(prototype)
  if not funcinfo(prototype).source:find "^@lua/qhost/" then jit.off(prototype) end
end

---@param given string[] the command line, without the program's name
---@return integer status
function cli.main(given)
  jit.attach(interpret_users_code, "bc") ---@diagnostic disable-line: undefined-field
  if (tonumber(jit.version:match "^LuaJIT 2%.1%.(%d+)$") or 0) >= SOUND_LUAJIT then jit.on() end
  if ranks.rank > 0 then return failure.guard(ranks.serve) end
  interrupt.set_action "exit"
  local status
  local failed = failure.guard_runs(function() status = dispatch(arguments.parse(given)) end)
  local rollout = package.loaded["qhost.rollout"]
  if rollout then failure.guard(rollout.close_all) end
  progress.clear()
  return status or failed
end

return cli
