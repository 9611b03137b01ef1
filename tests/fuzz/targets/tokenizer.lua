-- tokenizer.json, a text to encode and decode, and tokenizer_config.json.
local native = require "qhost.native.tokenizer"
local tiny = require "tests.fuzz.tiny"
local tokenizer = require "qhost.tokenizer"

local TEXT = "ab  abab's 12 <s> e\204\129\225\132\128\225\133\161\n\240\159\152\128\255 <t>b"
local MODEL =
  [["model":{"type":"BPE","vocab":{"a":0,"b":1,"ab":2,"Ġ":3,"Ġab":4,"?":5},"merges":["a b",["Ġ","ab"] ] ]]

local SEEDS = {
  { '{"pre_tokenizer":{"type":"ByteLevel"},' .. MODEL .. "}}", TEXT },
  {
    [[{"normalizer":{"type":"Sequence","normalizers":[{"type":"NFC"}]},"decoder":{"type":"ByteLevel"},
    "added_tokens":[{"content":"<s>","special":true,"lstrip":true,"rstrip":true},{"content":"é","single_word":true}],
    "pre_tokenizer":{"type":"Sequence","pretokenizers":[{"type":"Digits","individual_digits":true},
    {"type":"Split","pattern":{"Regex":"(?i:'s)| ?[\\p{L}]+|\\s+(?!\\S)"},"behavior":"Isolated"},
    {"type":"Split","pattern":{"String":"<"},"behavior":"Removed"},{"type":"ByteLevel","use_regex":false}]},]]
      .. MODEL
      .. ',"unk_token":"?","fuse_unk":true,"ignore_merges":true}}',
    TEXT,
    {
      eos_token = { content = "<s>" },
      chat_template = { { name = "default", template = "{{ eos_token }}" } },
    },
  },
}

return function(scratch)
  local function run(definition, text, config)
    tiny.place(scratch .. "/tokenizer.json", definition)
    tiny.place(scratch .. "/tokenizer_config.json", config)
    local loaded = tokenizer.load(scratch)
    if not loaded then return end
    text = text or TEXT
    tiny.using(loaded._handle, function(handle)
      local ids, ends = handle:encode(text, true)
      local size, decoded = #native.repair(text), loaded:decode(ids)
      if native.repair(decoded) ~= decoded then error "the decoded text isn't UTF-8" end
      for i, id in ipairs(ids) do
        if ends[i] > size then error "a token ends past the text" end
        handle:is_special(id)
      end
    end)
  end

  local words =
    [[normalized special lstrip rstrip single_word content added_tokens NFC Sequence Split Digits ByteLevel
    Isolated Removed invert Regex String add_prefix_space use_regex dropout byte_fallback unk_token fuse_unk #version
    eos_token chat_template (?= (?<= (?! (?: )* )+ +? *+ {9} \\K \\G \\b \\s \\S \\X \\1 (?R) (*ACCEPT) (*SKIP) [^ \u0301]]
  return { run = run, seeds = SEEDS, words = words }
end
