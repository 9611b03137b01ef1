-- What `qhost RECIPE.lua --help` prints: the recipe's opening comment, and each setting with its comment.
local common_settings = require "qhost.common_settings"
local files = require "qhost.files"
local inspect = require "qhost.inspect"
local launch = require "qhost.launch"
local setting = require "qhost.setting"
local tables = require "qhost.tables"
local without_bom = require("qhost.text").without_bom

local help = {}

local MAX_COLUMN = 44 -- at which the comments start

---@param source string
---@return string text ends with a blank line, unless it is empty
local function opening_comment(source)
  source = without_bom(source):gsub("^#![^\n]*\n", "")
  local _, block = source:match "^%s*%-%-%[(=*)%[%s*(.-)%s*%]%1%]"
  local lines = { block }
  for line in (block and "" or source):gmatch "[^\n]*" do
    if line ~= "" and (not line:find "^%-%-" or line:find "^%-%-%-@") then break end
    lines[#lines + 1] = line:match "^%-%-+ ?(.*)"
  end
  return #lines > 0 and table.concat(lines, "\n") .. "\n\n" or ""
end

---@param line string
---@return string code with its strings emptied
---@return string? comment
local function split_line(line)
  local code, quote, at = {}, nil, 1
  while at <= #line do
    local character = line:sub(at, at)
    if not quote and line:find("^%-%-", at) then
      return table.concat(code), line:match("^%-+%s*(.-)%s*$", at)
    end
    if quote and character == "\\" then
      at = at + 1
    elseif character == quote or (not quote and character:find "[\"']") then
      quote = not quote and character or nil
    elseif not quote then
      code[#code + 1] = character
    end
    at = at + 1
  end
  return table.concat(code), nil
end

---The comment above or after each setting in the table that `source` gives to q.config.
---@param source string
---@return table<string, string>
local function read_comments(source)
  local comments, above, depth = {}, {}, 0
  for line in source:gmatch "[^\n]+" do
    local code, comment = split_line(line)
    code = depth > 0 and code or code:match "config%s*%(?%s*({.*)"
    above[#above + 1] = code and comment or nil
    if code and code:find "%S" then
      local key
      for name, mark in code:gmatch "([%w_]*)%s*([{}=])" do
        depth = depth + (mark == "{" and 1 or mark == "}" and -1 or 0)
        key = mark == "=" and depth == 1 and name or key
      end
      if key and #above > 0 then comments[key] = table.concat(above, " ") end
      above = {}
    end
  end
  return comments
end

---@param values table<string, any>
---@param helps table<string, string>
---@return string
local function listing(values, helps)
  local keys, lines, column = tables.sorted_keys(values), {}, 0
  for i, key in ipairs(keys) do
    local value = values[key]
    lines[i] = ("  %s=%s"):format(key, type(value) == "string" and value or inspect.format(value))
    if helps[key] and #lines[i] <= MAX_COLUMN then column = math.max(column, #lines[i]) end
  end
  for i, key in ipairs(keys) do
    if helps[key] then lines[i] = lines[i] .. (" "):rep(column - #lines[i]) .. "  " .. helps[key] end
  end
  return table.concat(lines, "\n")
end

---@param declared table<string, qhost.Setting>
---@param defaults table<string, any>
function help.show(declared, defaults)
  local source = files.read(launch.recipe):gsub("\r\n", "\n")
  local sources = { source }
  for _, module in pairs(launch.modules) do
    sources[#sources + 1] = module.source
  end
  local helps, common = read_comments(table.concat(sources, "\n")), {}
  for key, own in pairs(declared) do
    helps[key] = own.help or helps[key]
  end
  for key, each in pairs(common_settings.DECLARED) do
    if not declared[key] then
      common[key], helps[key] = each.default == nil and "" or each.default, each.help
    end
  end
  local text = "%susage: qhost [FLAG ...] %s [key=value ...]\n\nSettings and their defaults:\n%s\n\n"
    .. "Every recipe also takes:\n%s"
  text = text:format(opening_comment(source), launch.recipe, listing(defaults, helps), listing(common, helps))
  print(inspect.plain(text))
end

---@param name string
---@param command { usage: string, summary: string, settings?: table<string, any> }
function help.show_command(name, command)
  local defaults, helps = {}, {}
  for key, entry in pairs(command.settings) do
    local declared = setting.of(key, entry)
    defaults[key], helps[key] = declared.default, declared.help
  end
  local text = "qhost %s: %s\n\nusage: qhost %s %s\n\nSettings and their defaults:\n%s"
  print(text:format(name, command.summary, name, command.usage, listing(defaults, helps)))
end

return help
