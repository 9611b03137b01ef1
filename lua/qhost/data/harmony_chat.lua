-- Gives an ordinary chat the shape that gpt-oss's template takes, where it would drop a part in silence or refuse it.
local REASONING_FIELDS = require("qhost.chat").REASONING_FIELDS
local fail = require "qhost.fail"
local json = require "qhost.json"
local reply = require "qhost.reply"

local harmony_chat = {}

local INSTRUCTS = { system = true, developer = true }

---Gathers all that belongs in the analysis channel: any <think> part, and the words beside a call.
---@param message table
local function gather_reasoning(message)
  local parts = {}
  for _, field in ipairs(REASONING_FIELDS) do
    if type(message[field]) == "string" and message[field] ~= "" then
      parts[1] = parts[1] or message[field]
    end
    if type(message[field]) == "string" then message[field] = nil end
  end
  if type(message.content) == "string" then
    local thought, content = reply.split_reasoning(message.content)
    local has_calls = type(message.tool_calls) == "table" and message.tool_calls[1]
    for _, part in ipairs { thought or "", has_calls and content or "" } do
      if part:find "%S" then parts[#parts + 1] = part end
    end
    message.content = has_calls and "" or content
  end
  if parts[1] then message.reasoning_content = table.concat(parts, "\n\n") end
end

---@param chat table[] the caller's own messages, which are changed
function harmony_chat.fit(chat)
  while chat[2] and INSTRUCTS[chat[1].role] and INSTRUCTS[chat[2].role] do
    chat[1].content = chat[1].content .. "\n\n" .. table.remove(chat, 2).content
  end
  for index, message in ipairs(chat) do
    if index > 1 and INSTRUCTS[message.role] then
      fail("this model's chat template drops a %s message that doesn't open the chat", message.role)
    end
    if message.role == "assistant" then gather_reasoning(message) end
  end
end

---@param tools table[]
---@return table[] tools each with the description that the template needs
function harmony_chat.described(tools)
  local described = {}
  for i, tool in ipairs(tools) do
    local body = tool["function"]
    described[i] = tool
    if type(body) == "table" and type(body.description) ~= "string" then
      described[i] = json.copy(tool)
      described[i]["function"] = json.copy(body)
      described[i]["function"].description = ""
    end
  end
  return described
end

return harmony_chat
