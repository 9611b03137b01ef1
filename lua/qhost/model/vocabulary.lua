-- Whether a token id means the same to a scorer as to the model that sampled it.
local fail = require "qhost.fail"
local native_tokenizer = require("qhost.tokenizer").handle

local vocabulary = {}

---Of each model that has sampled, by its name. It holds no device memory.
---@type table<string, { size: integer, tokenizer?: qhost.Tokenizer }>
local known = {}

---@param model qhost.Model
---@return string name for a sequence's `sampled_by`
function vocabulary.note(model)
  known[model.name] = known[model.name] or { size = model.vocab_size, tokenizer = model.tokenizer }
  return model.name
end

---@param name string of the model that sampled
---@param model qhost.Model
---@param tokens integer[]
---@param agreed table<integer, true> the ids that were compared before
---@return string? difference
local function difference(name, model, tokens, agreed)
  local own = known[name]
  if not (own.tokenizer and model.tokenizer) then
    return own.size ~= model.vocab_size and ("they have %d and %d tokens"):format(model.vocab_size, own.size)
      or nil
  end
  for _, id in ipairs(tokens) do
    if not agreed[id] then
      local meant, read =
        native_tokenizer(own.tokenizer):token_bytes(id), native_tokenizer(model.tokenizer):token_bytes(id)
      if meant ~= read then return ("they read token %d as %q and %q"):format(id, read, meant) end
      agreed[id] = true
    end
  end
  return nil
end

---Only the ids in use are compared, so models of one family may differ in padding and in spare tokens.
---@param caller string
---@param model qhost.Model that is to score the batch
---@param batch qhost.Sequence[]
function vocabulary.check(caller, model, batch)
  local agreed = {}
  for _, sequence in ipairs(batch) do
    local name = sequence.sampled_by
    if name and known[name] and name ~= model.name then
      agreed[name] = agreed[name] or {}
      local found = difference(name, model, sequence.tokens, agreed[name])
      if found then
        fail("%s: %s has another vocabulary than %s, which sampled: %s", caller, model.name, name, found)
      end
    end
  end
end

return vocabulary
