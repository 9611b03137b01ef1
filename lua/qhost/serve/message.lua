-- Reads a growing completion as a chat's message: reasoning, content and tool calls. As with the text, what it has
-- once given never changes, so a stream adds up to the whole.
local reply = require "qhost.reply"
local tool_calls = require "qhost.data.tool_calls"

local message = {}

---What a chat asks of its replies.
---@class qhost.ReplyForm
---@field separates_reasoning boolean
---@field is_reasoning boolean the prompt ends inside the reasoning
---@field start string the reply's first characters, which are in the prompt so that it must call a tool
---@field schemas? table<string, any> of the tools, if it may call any
---@field one_call? boolean

---The text without an ending that may yet become a tag.
---@param text string
---@return string
local function settled(text)
  local tail = text:sub(-16):match "<[^<]*$"
  for _, tag in ipairs(tail and reply.TAGS or {}) do
    if #tail < #tag and tag:sub(1, #tail) == tail then return text:sub(1, -#tail - 1) end
  end
  return text
end

---A malformed call stays in the content, so that the client sees all that the model wrote.
---@param text string
---@param form qhost.ReplyForm
---@param id string
---@return string content
---@return table[]? calls
local function take_calls(text, form, id)
  local calls, content = reply.calls(text, assert(form.schemas))
  local worded = {}
  for i, call in ipairs(calls) do
    if call.fault then return reply.trimmed(text), nil end
    local body = { name = call.name, arguments = tool_calls.to_json(call.arguments) }
    worded[i] = { id = ("call_%s_%d"):format(id, i - 1), type = "function", ["function"] = body }
  end
  return content, worded[1] and (form.one_call and { worded[1] } or worded)
end

---As much of the message as is certain.
---@param text string the completion so far
---@param form qhost.ReplyForm
---@param id string of the output
---@param is_whole boolean
---@return { reasoning?: string, content: string, calls?: table[] }
function message.read(text, form, id, is_whole)
  text = form.start .. (is_whole and text or settled(text))
  local reasoning, content = nil, text
  if form.separates_reasoning then
    reasoning, content = reply.split_reasoning(text, form.is_reasoning)
    if reasoning or not (is_whole or content:find "%S") then content = content:match "^%s*(.*)" end
  end
  if not form.schemas then return { reasoning = reasoning, content = content } end
  if not is_whole then
    return {
      reasoning = reasoning,
      content = reply.trimmed(content:sub(1, (content:find(reply.CALL) or 0) - 1)),
    }
  end
  local rest, calls = take_calls(content, form, id)
  return { reasoning = reasoning, content = rest, calls = calls }
end

return message
