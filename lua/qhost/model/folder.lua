-- Making one model's folder from another's.
local files = require "qhost.files"
local json = require "qhost.json"

local folder = {}

folder.SHARD_BYTES = 5e9

local MAX_FILE_BYTES = 2 ^ 28
local TOKENIZER_FILES = {
  "added_tokens.json",
  "chat_template.jinja",
  "generation_config.json",
  "merges.txt",
  "special_tokens_map.json",
  "tokenizer.json",
  "tokenizer.model",
  "tokenizer_config.json",
  "vocab.json",
}

---Splits a valid JSON object into the text of each `"key": value`.
---@param text string
---@return string[]
local function split_members(text)
  local members, depth, start, at = {}, 0, 1, 1
  while true do
    local found, _, mark = text:find('([][{},"])', at)
    if not found then return members end
    at = found + 1
    if mark == '"' then
      repeat
        local next_mark = text:find('["\\]', at) --[[@as integer]]
        at = next_mark + (text:sub(next_mark, next_mark) == '"' and 1 or 2)
      until at == next_mark + 1
    elseif mark == "{" or mark == "[" then
      depth, start = depth + 1, depth == 0 and at or start
    else
      if depth == 1 then
        members[#members + 1], start = text:sub(start, found - 1):match "^%s*(.*%S)", at
      end
      if mark ~= "," then depth = depth - 1 end
    end
  end
end

---A config's text with some fields set, or with json.null removed. The others keep their text, since encoding
---them again would turn 1.0 into 1, which strict readers refuse.
---@param path string
---@param changes table<string, any>
---@return string
function folder.edit_config(path, changes)
  local kept = {}
  json.read(path) -- raises an error unless it is valid
  for _, member in ipairs(split_members(files.read(path))) do
    if changes[next(json.decode("{" .. member .. "}"))] == nil then kept[#kept + 1] = member end
  end
  for _, key in ipairs(json.keys(changes)) do
    if changes[key] ~= json.null then
      kept[#kept + 1] = json.encode(key) .. ": " .. json.encode(changes[key])
    end
  end
  return "{\n  " .. table.concat(kept, ",\n  ") .. "\n}\n"
end

---Copies the tokenizer into a new or empty folder, and calls `write`. Nothing is left behind if that fails.
---@param source string
---@param target string
---@param write fun()
function folder.derive(source, target, write)
  local existed = files.exists(target)
  if existed and not (files.is_folder(target) and #files.list(target) == 0) then
    error(target .. " exists and isn't an empty folder", 0)
  end
  files.make_folder(target)
  local ok, problem = pcall(function()
    for _, name in ipairs(TOKENIZER_FILES) do
      local path = source .. "/" .. name
      if files.exists(path) then files.write(target .. "/" .. name, files.read(path, MAX_FILE_BYTES)) end
    end
    write()
  end)
  if ok then return end
  for _, name in ipairs(files.list(target)) do
    files.remove(target .. "/" .. name)
  end
  if not existed then files.remove(target) end
  error(problem, 0)
end

return folder
