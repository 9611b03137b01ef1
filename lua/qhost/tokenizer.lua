-- A checkpoint's tokenizer and chat template: `model.tokenizer`.
local chat = require "qhost.chat"
local fail = require "qhost.fail"
local files = require "qhost.files"
local json = require "qhost.json"
local native = require "qhost.native.tokenizer"
local options = require "qhost.options"
local strings = require "qhost.jinja.strings"
local tables = require "qhost.tables"
local template = require "qhost.jinja.template"

local tokenizer = {}

local MAX_TEMPLATE_FILE = 2 ^ 25 -- a template that is merely too long is refused only when it is used

---@class qhost.Tokenizer
---@field stop_ids integer[] the tokens that end the assistant's turn
---@field start_ids integer[] the tokens that open a text without a chat template, such as BOS
---@field _handle qhost.TokenizerHandle
---@field _special_tokens table<string, string> such as bos_token
---@field _templates table<string, { source: string, name: string, compiled: qhost.jinja.Template? }>
---@field _folder string
---@field _harmony? table<string, integer>
local Tokenizer = {}
Tokenizer.__index = Tokenizer

---@class qhost.Message
---@field role string "system", "user", "assistant" or "tool"
---@field content? string|table
---@field reasoning_content? string
---@field tool_calls? table[]
---@field name? string of the tool that answers

---@class qhost.ChatOptions
---@field add_generation_prompt? boolean end with the tokens that open the assistant's turn
---@field tools? table[] JSON schemas of the functions that the model may call
---@field enable_thinking? boolean
---@field variables? table<string, any> other variables that the template reads

local CHAT_OPTIONS = {
  add_generation_prompt = { type = "boolean", default = false },
  tools = { type = "table" },
  enable_thinking = { type = "boolean" },
  variables = { type = "table", default = {} },
}

---@param self any
---@param method string
local function check_self(self, method) options.check_self(self, Tokenizer, "tokenizer", method) end

---The ids of a text. No special token is added, but those spelt out in the text are recognised.
---@param text string
---@return integer[]
function Tokenizer:encode(text)
  check_self(self, "encode")
  return (self._handle:encode(text))
end

---The text of the ids, special tokens included, as valid UTF-8.
---@param ids integer[]
---@return string
function Tokenizer:decode(ids)
  check_self(self, "decode")
  return self._handle:decode(ids)
end

---Compiled on first use, so that a model whose template is refused still loads.
---@param self qhost.Tokenizer
---@param has_tools boolean
---@return qhost.jinja.Template
local function choose_template(self, has_tools)
  local entry = has_tools and self._templates.tool_use or self._templates.default
  if not entry then
    fail(
      "chat: %s has no default chat template, in chat_template.jinja or tokenizer_config.json",
      self._folder
    )
  end
  entry.compiled = entry.compiled or template.compile(entry.source, entry.name)
  return entry.compiled
end

---The names that the default template has in it.
---@param self qhost.Tokenizer
---@return table<string, true>
function tokenizer.template_names(self) return choose_template(self, false).names end

---@param self qhost.Tokenizer
---@param messages qhost.Message[]
---@param opts? qhost.ChatOptions
---@param is_unmasked? boolean
---@return { tokens: integer[], mask: integer[] }
function tokenizer.render_chat(self, messages, opts, is_unmasked)
  local chosen = options.check("chat", opts, CHAT_OPTIONS)
  if json.is_object(chosen.tools) then fail "chat: option 'tools' must be a list of tools" end
  local variables = tables.merge(
    { tools = chosen.tools or json.null, documents = json.null, enable_thinking = chosen.enable_thinking },
    self._special_tokens
  )
  for name, value in pairs(chosen.variables) do
    if type(name) ~= "string" or name == "messages" or (CHAT_OPTIONS[name] and name ~= "variables") then
      fail("chat: '%s' can't be set through 'variables'", tostring(name))
    end
    variables[name] = value
  end
  local setup = {
    handle = self._handle,
    template = choose_template(self, chosen.tools ~= nil),
    stop_ids = self.stop_ids,
    variables = variables,
    is_unmasked = is_unmasked,
  }
  return chat.sequence(setup, messages, chosen.add_generation_prompt)
end

---A sequence from the checkpoint's template, masked to the assistant's turns and their stop tokens.
---@param messages qhost.Message[]
---@param opts? qhost.ChatOptions
---@return { tokens: integer[], mask: integer[] }
function Tokenizer:chat(messages, opts)
  check_self(self, "chat")
  return tokenizer.render_chat(self, messages, opts)
end

---The texts of bos_token, eos_token and their like. Each is written as a string or as { content = }.
---@param configs table[] the later ones win
---@return table<string, string>
local function special_tokens(configs)
  local texts = {}
  for _, config in ipairs(configs) do
    for name, token in pairs(config) do
      local text = type(token) == "table" and token.content or token
      if name:find("_token$") and type(text) == "string" then texts[name] = text end
    end
  end
  return texts
end

---The templates by name. Files take the place of tokenizer_config.json's, as in transformers.
---@param folder string
---@param configured any its chat_template: a string, or a list of { name =, template = }
---@return table<string, { source: string, name: string }>
local function read_templates(folder, configured)
  local templates, config_path = {}, folder .. "/tokenizer_config.json"
  for name, file in pairs {
    default = "chat_template.jinja",
    tool_use = "additional_chat_templates/tool_use.jinja",
  } do
    local path = folder .. "/" .. file
    if files.exists(path) then
      templates[name] = { source = files.read(path, MAX_TEMPLATE_FILE), name = path }
    end
  end
  if next(templates) or configured == nil or configured == json.null then return templates end
  if type(configured) ~= "table" or json.is_object(configured) then
    configured = { { name = "default", template = configured } }
  end
  for _, entry in ipairs(configured) do
    if type(entry) ~= "table" or type(entry.name) ~= "string" or type(entry.template) ~= "string" then
      error(config_path .. ": chat_template must be a string or a list of { name, template }", 0)
    end
    templates[entry.name] = { source = entry.template, name = config_path .. ": chat_template" }
  end
  return templates
end

local HARMONY_MARKERS = { "start", "channel", "constrain", "message", "end", "return", "call" }

---@param self qhost.Tokenizer
---@return table<string, integer>?
local function find_harmony(self)
  local default, ids = self._templates.default, {}
  if not (default and default.source:find("<|channel|>", 1, true)) then return nil end
  for _, name in ipairs(HARMONY_MARKERS) do
    ids[name] = self._handle:find(("<|%s|>"):format(name))
    if not ids[name] then return nil end
  end
  return ids
end

---The ids of harmony's markers by name, if the model chats in that format, as gpt-oss does.
---@param self qhost.Tokenizer
---@return table<string, integer>?
function tokenizer.harmony(self) return self._harmony end

---Reads the tokenizer of a model's folder. Nil if it has no tokenizer.json.
---@param folder string
---@param stop_ids? integer[] from the model's configs; the tokenizer's eos_token is added
---@return qhost.Tokenizer?
function tokenizer.load(folder, stop_ids)
  if not files.exists(folder .. "/tokenizer.json") then return nil end
  local config = json.read_object(folder .. "/tokenizer_config.json")
  local self = setmetatable({
    stop_ids = {},
    _handle = native.load(folder .. "/tokenizer.json"),
    _special_tokens = special_tokens { json.read_object(folder .. "/special_tokens_map.json"), config },
    _templates = read_templates(folder, config.chat_template),
    _folder = folder,
  }, Tokenizer)
  self.start_ids, self._harmony = self._handle:start_ids(), find_harmony(self)
  local candidates, seen = tables.slice(stop_ids or {}), {}
  candidates[#candidates + 1] = self._handle:find(self._special_tokens.eos_token or "")
  for _, name in ipairs(self._harmony and { "return", "call" } or {}) do -- config.json lacks <|call|>
    candidates[#candidates + 1] = self._harmony[name]
  end
  for _, id in ipairs(candidates) do
    if not seen[id] then table.insert(self.stop_ids, id) end
    seen[id] = true
  end
  return self
end

local BYTE_LEVEL_SPECIALS = { "<|end|>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>" } -- from id 256
local BYTE_LEVEL_TEMPLATE = [[
{%- for message in messages %}
  {%- if message.role not in ['system', 'user', 'assistant', 'tool'] %}
    {{- raise_exception('a role is system, user, assistant or tool, not ' ~ message.role) }}
  {%- endif %}
  {{- '<|' + message.role + '|>' + message.content }}
  {%- if message.role == 'assistant' %}<|end|>{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>{% endif %}]]

---The 256 bytes as tokenizer.json spells them: those that aren't printable take characters from U+0100 on.
---@return table<string, integer>
local function byte_vocabulary()
  local vocabulary, spare = {}, 0x100
  for byte = 0, 255 do
    local printable = byte > 0x20 and (byte < 0x7F or byte > 0xA0) and byte ~= 0xAD
    vocabulary[strings.from_code(printable and byte or spare)] = byte
    if not printable then spare = spare + 1 end
  end
  return vocabulary
end

---Writes the tokenizer of the built-in models: a token for each byte, one for each role, and one that ends
---the assistant's turn.
---@param folder string
---@return { vocab_size: integer, stop_ids: integer[] }
function tokenizer.write_byte_level(folder)
  local added = {}
  for i, content in ipairs(BYTE_LEVEL_SPECIALS) do
    -- stylua: ignore
    added[i] = {
      id = 255 + i, content = content, special = true,
      normalized = false, single_word = false, lstrip = false, rstrip = false,
    }
  end
  local byte_level = { type = "ByteLevel", add_prefix_space = false, trim_offsets = false, use_regex = false }
  files.make_folder(folder)
  json.write(folder .. "/tokenizer.json", {
    version = "1.0",
    added_tokens = added,
    pre_tokenizer = byte_level,
    decoder = byte_level,
    model = { type = "BPE", vocab = byte_vocabulary(), merges = {} },
  })
  json.write(folder .. "/tokenizer_config.json", {
    tokenizer_class = "PreTrainedTokenizerFast",
    eos_token = added[1].content,
    clean_up_tokenization_spaces = false,
    chat_template = BYTE_LEVEL_TEMPLATE,
  })
  return { vocab_size = 256 + #added, stop_ids = { added[1].id } }
end

---The native tokenizer, for the library's own use.
---@param self qhost.Tokenizer
---@return qhost.TokenizerHandle
function tokenizer.handle(self) return self._handle end

return tokenizer
