-- Reads a growing completion as text. Returned text never changes, so a stream adds up to the whole.
local native_tokenizer = require("qhost.tokenizer").handle
local reply = require "qhost.reply"

local reader = {}

local REPLACEMENT = "\239\191\189" -- U+FFFD, which a character's first bytes decode to

---@class qhost.Reader
---@field completion qhost.Completion
---@field text string so far
---@field private tokenizer? qhost.Tokenizer
---@field private ask qhost.Ask
---@field private stops { stop_ids: integer[], stop_strings: string[] }
---@field private decoded integer tokens
---@field private held string text that may be the start of a stop string
local Reader = {}
Reader.__index = Reader

---@param completion qhost.Completion
---@param tokenizer? qhost.Tokenizer without one, the text stays empty
---@param ask qhost.Ask
---@param stops { stop_ids: integer[], stop_strings: string[] }
---@return qhost.Reader
function reader.new(completion, tokenizer, ask, stops)
  local self = { completion = completion, tokenizer = tokenizer, ask = ask, stops = stops }
  self.text, self.held, self.decoded = "", "", 0
  return setmetatable(self, Reader)
end

---@private
---@param text string
---@return integer? start
---@return string? stop
function Reader:find_stop(text)
  local first, found
  for _, stop in ipairs(self.stops.stop_strings) do
    local start = text:find(stop, 1, true)
    if start and (not first or start < first) then
      first, found = start, stop
    end
  end
  return first, found
end

---The id or the string that stopped the completion.
---@return integer|string|nil
function Reader:matched()
  local tokens = self.completion.tokens
  if self.completion.finish ~= "stop" then return nil end
  for _, id in ipairs(self.stops.stop_ids) do
    if id == tokens[#tokens] then return id end
  end
  return (select(2, self:find_stop(self.tokenizer:decode(tokens))))
end

---Special tokens are skipped, except for the tags that are needed to parse a chat's reply.
---@private
---@param id integer
---@return boolean
function Reader:shows(id)
  local handle, form = native_tokenizer(self.tokenizer), self.ask.reply_form
  if self.ask.keeps_special or not handle:is_special(id) then return true end
  return form ~= nil and reply.is_read(self.tokenizer, form, id)
end

---@private
---@return string text of the tokens that are new, unless they end inside a character
function Reader:decode_new()
  local tokens, shown = self.completion.tokens, {}
  local ends_in_stop_id = not self.ask.keeps_stop and type(self:matched()) == "number"
  for i = self.decoded + 1, #tokens - (ends_in_stop_id and 1 or 0) do
    if self:shows(tokens[i]) then shown[#shown + 1] = tokens[i] end
  end
  local text = self.ask.reply_form and reply.decode(self.tokenizer, shown) or self.tokenizer:decode(shown)
  if not self.completion.finish and text:sub(-#REPLACEMENT) == REPLACEMENT then return "" end
  self.decoded = #tokens
  return text
end

---@private
---@param text string
---@return integer bytes at its end that a stop string starts with
function Reader:undecided(text)
  local most = 0
  for _, stop in ipairs(self.stops.stop_strings) do
    for size = math.min(#stop - 1, #text), most + 1, -1 do
      if text:byte(-size) == stop:byte() and text:sub(-size) == stop:sub(1, size) then
        most = size
        break
      end
    end
  end
  return most
end

---Adds to `text` what has become certain, and returns that.
---@return string
function Reader:read()
  if not self.tokenizer then return "" end
  local text = self.held .. self:decode_new()
  local certain = #text - (self.completion.finish and 0 or self:undecided(text))
  self.held = text:sub(certain + 1)
  if self.completion.finish == "stop" then
    local start, stop = self:find_stop(text)
    if start then certain = start - 1 + (self.ask.keeps_stop and #stop or 0) end
  end
  local new = text:sub(1, certain)
  self.text = self.text .. new
  return new
end

return reader
