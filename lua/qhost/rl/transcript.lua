-- How an episode becomes tokens. Each observation is encoded once, and what the model wrote never is.
local transcript = {}

---@class qhost.Transcript
---@field package tokenizer qhost.Tokenizer
---@field package instructions string
---@field package chat boolean
local Transcript = {}
Transcript.__index = Transcript

---@param tokenizer qhost.Tokenizer
---@param instructions string
---@param chat boolean
---@return qhost.Transcript
function transcript.new(tokenizer, instructions, chat)
  return setmetatable({ tokenizer = tokenizer, instructions = instructions, chat = chat }, Transcript)
end

local CUED = { add_generation_prompt = true }

---The prompt of a turn that follows no other.
---@param observation string
---@return integer[]
function Transcript:opening(observation)
  local text = self.instructions .. observation
  if not self.chat then return self.tokenizer:encode(text) end
  return self.tokenizer:chat({ { role = "user", content = text } }, CUED).tokens
end

---What the template writes from the end of an assistant's turn to its next cue. It comes from a chat of
---stand-ins, since a template may rewrite earlier turns.
---@param tokenizer qhost.Tokenizer
---@param observation string
---@return integer[] tokens, integer stop the position of the token that ends the turn
local function chat_bridge(tokenizer, observation)
  local chat = tokenizer:chat({
    { role = "user", content = "..." },
    { role = "assistant", content = "..." },
    { role = "user", content = observation },
  }, CUED)
  local stop = #chat.tokens
  while stop > 1 and chat.mask[stop] == 0 do
    stop = stop - 1
  end
  return chat.tokens, stop
end

---The prompt of a turn that follows `previous`.
---@param previous qhost.Sequence
---@param observation string
---@return integer[]
function Transcript:continuation(previous, observation)
  local prompt = {}
  for i, id in ipairs(previous.tokens) do
    prompt[i] = id
  end
  local added, first
  if self.chat then
    added, first = chat_bridge(self.tokenizer, observation)
    if added[first] == prompt[#prompt] then first = first + 1 end -- the model ended its turn itself
  else
    added, first = self.tokenizer:encode(observation), 1
  end
  for i = first, #added do
    prompt[#prompt + 1] = added[i]
  end
  return prompt
end

---Gives `turn`, whose prompt began with `previous`, that one's mask, log-probs and other per-token values.
---@param turn qhost.Sequence
---@param previous qhost.Sequence
function transcript.inherit(turn, previous)
  for name, earlier in pairs(previous) do
    local later = turn[name]
    local is_per_token = name ~= "allowed" and type(earlier) == "table" and #earlier == #previous.tokens
    if is_per_token and type(later) == "table" and #later == #turn.tokens then
      for i, value in ipairs(earlier) do
        later[i] = value or later[i] -- the last token had no route yet
      end
    end
  end
end

return transcript
