local json = require "qhost.json"
local t = require "tests.lua.testing"
local tokenizer = require "qhost.tokenizer"

local REPLACEMENT = "\239\191\189"

-- A folder with the byte-level tokenizer, after `change` has edited one of its files.
local function edited(file, change)
  local folder = t.folder()
  tokenizer.write_byte_level(folder)
  local content = json.read(folder .. "/" .. file)
  change(content, folder)
  json.write(folder .. "/" .. file, content)
  return folder
end

local folder = t.folder()
local written = tokenizer.write_byte_level(folder)
local bytes = assert(tokenizer.load(folder, {}))

t.test("the built-in tokenizer's ids are bytes, then special tokens", function()
  t.equal(written, { vocab_size = 261, stop_ids = { 256 } })
  t.equal(bytes:encode("a\0é <|end|>"), { 97, 0, 0xC3, 0xA9, 32, 256 })
  t.equal(bytes:decode { 97, 0, 0xC3, 0xA9, 32, 256 }, "a\0é <|end|>")
  t.equal(bytes:encode(""), {})
end)

t.test(
  "a folder without tokenizer.json has no tokenizer",
  function() t.equal(tokenizer.load(t.folder(), {}), nil) end
)

t.test("the stop ids are the model's and the eos_token, once each", function()
  t.equal(bytes.stop_ids, { 256 })
  t.equal(tokenizer.load(folder, { 7, 256, 7 }).stop_ids, { 7, 256 })
  local as_object = edited(
    "tokenizer_config.json",
    function(config) config.eos_token = { content = "<|user|>" } end
  )
  t.equal(tokenizer.load(as_object, { 7 }).stop_ids, { 7, 258 })
end)

t.test("ill-formed UTF-8 becomes U+FFFD both ways", function()
  t.equal(bytes:decode { 0xE2, 0x82, 97, 0xED, 0xA0, 0xFF }, REPLACEMENT .. "a" .. REPLACEMENT:rep(3))
  t.equal(bytes:encode("\226\130a"), bytes:encode(REPLACEMENT .. "a"))
end)

t.test(
  "ids past the last token decode to nothing",
  function() t.equal(bytes:decode { 97, 261, 150000, 98 }, "ab") end
)

t.test("bad arguments are named", function()
  t.raises("text must be a string, got number", bytes.encode, bytes, 1)
  t.raises("ids must be a list of token ids, got string", bytes.decode, bytes, "a")
  t.raises("ids[2] is -1", bytes.decode, bytes, { 1, -1 })
  t.raises("ids[1] is 1.5", bytes.decode, bytes, { 1.5 })
  t.raises("call it with a colon: tokenizer:encode", bytes.encode, "a")
  local closed = assert(tokenizer.load(folder, {}))
  closed._handle:close()
  t.raises("this tokenizer is closed", closed.encode, closed, "a")
end)

local function split(pattern, behavior)
  return function(file)
    local step = { type = "Split", pattern = { Regex = pattern }, behavior = behavior or "Isolated" }
    file.pre_tokenizer = { type = "Sequence", pretokenizers = { step, file.pre_tokenizer } }
  end
end

t.test("what is unsupported or damaged is refused by name", function()
  for message, change in pairs {
    ["model 'Unigram' is not supported"] = function(file) file.model.type = "Unigram" end,
    ["it has no model"] = function(file) file.model = 3 end,
    ["normalizer 'NFKC' is not supported"] = function(file) file.normalizer = { type = "NFKC" } end,
    ["pre_tokenizer 'Metaspace' is not supported"] = function(file)
      file.pre_tokenizer = { type = "Metaspace" }
    end,
    ["only byte-level BPE is supported"] = function(file) file.pre_tokenizer = json.null end,
    ["decoder 'Fuse' is not supported"] = function(file) file.decoder = { type = "Fuse" } end,
    ["byte_fallback is not supported"] = function(file) file.model.byte_fallback = true end,
    ["BPE dropout is not supported"] = function(file) file.model.dropout = 0.1 end,
    ["end_of_word_suffix is not supported"] = function(file) file.model.end_of_word_suffix = "</w>" end,
    ["Split behavior 'Contiguous' is not supported"] = split("a", "Contiguous"),
    ["pre_tokenizer pattern '(a': missing closing parenthesis"] = split("(a"),
    ["nested and intersected character classes"] = split("[a-z&&[^b]]"),
    ["merge 1: 'ab' is not in the vocabulary"] = function(file) file.model.merges = { "a b" } end,
    ["merge 1: expected two tokens"] = function(file) file.model.merges = { { "a", 1 } } end,
    ["model.vocab must be an object"] = function(file) file.model.vocab = { 1 } end,
    ["the id of token 'a' must be an integer"] = function(file) file.model.vocab.a = 2 ^ 40 end,
    ["tokens 'a' and 'b' share the id 98"] = function(file) file.model.vocab.a = 98 end,
    ["an added token's content must be"] = function(file) file.added_tokens[1].content = 5 end,
  } do
    t.raises(message, tokenizer.load, edited("tokenizer.json", change), {})
  end
end)

t.test("a pattern that backtracks without bound is stopped", function()
  local hostile = assert(tokenizer.load(edited("tokenizer.json", split("(a+)+$")), {}))
  t.raises("backtracks too much", hostile.encode, hostile, ("a"):rep(60) .. "b")
end)

local function chat_text(model_folder, opts)
  local subject = assert(tokenizer.load(model_folder, {}))
  return subject:decode(subject:chat({ { role = "user", content = "q" } }, opts).tokens)
end

t.test("of named templates, tool_use serves a chat with tools", function()
  local named = edited(
    "tokenizer_config.json",
    function(config)
      config.chat_template =
        { { name = "tool_use", template = "tools" }, { name = "default", template = "plain" } }
    end
  )
  t.equal(chat_text(named), "plain")
  t.equal(chat_text(named, { tools = {} }), "tools")
  t.write(named .. "/chat_template.jinja", "from a file")
  t.equal(chat_text(named), "from a file")
end)

t.test("a missing or refused template stops only chat", function()
  local missing = edited("tokenizer_config.json", function(config) config.chat_template = nil end)
  t.raises("has no default chat template", chat_text, missing)
  t.write(missing .. "/chat_template.jinja", "\n{% include 'other' %}")
  t.equal(tokenizer.load(missing, {}):encode("a"), { 97 })
  t.raises("chat_template.jinja:2: the tag 'include' is not supported", chat_text, missing)
end)

t.finish()
