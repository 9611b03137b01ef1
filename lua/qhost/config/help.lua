-- What `qhost RECIPE.lua --help` prints: the recipe's opening comment, and its settings with theirs.
local files = require "qhost.files"
local inspect = require "qhost.inspect"
local launch = require "qhost.launch"

local settings = {}

local MAX_COLUMN = 44 -- at which the comments start

---@param source string
---@return string text ends with a blank line, unless it is empty
local function opening_comment(source)
  source = source:gsub("^\239\187\191", ""):gsub("^#![^\n]*\n", "")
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

---@param defaults table<string, any>
function settings.list(defaults)
  local source = files.read(launch.recipe):gsub("\r\n", "\n")
  local sources = { source }
  for _, module in pairs(launch.modules) do
    sources[#sources + 1] = module.source
  end
  local comments, keys = read_comments(table.concat(sources, "\n")), inspect.sorted_keys(defaults)
  local lines, column = {}, 0
  for i, key in ipairs(keys) do
    local default = defaults[key]
    lines[i] = ("  %s=%s"):format(key, type(default) == "string" and default or inspect.format(default))
    if comments[key] and #lines[i] <= MAX_COLUMN then column = math.max(column, #lines[i]) end
  end
  for i, key in ipairs(keys) do
    if comments[key] then lines[i] = lines[i] .. (" "):rep(column - #lines[i]) .. "  " .. comments[key] end
  end
  local usage = ("usage: qhost [FLAG ...] %s [key=value ...]\n\n"):format(launch.recipe)
  print(
    inspect.plain(
      opening_comment(source) .. usage .. "Settings and their defaults:\n" .. table.concat(lines, "\n")
    )
  )
end

return settings
