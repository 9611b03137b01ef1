---@meta qhost.native.tokenizer
local native = {}

---@class qhost.TokenizerHandle
local handle = {}

---@param text string
---@param with_ends? boolean
---@return integer[] ids
---@return integer[] ends on request, the position of each token's last byte
function handle:encode(text, with_ends) end

---What spells an added token stays text.
---@param text string
---@return integer[] ids
function handle:encode_plain(text) end

---@param ids integer[]
---@return string
function handle:decode(ids) end

---The id of a token, as tokenizer.json spells it.
---@param name string
---@return integer?
function handle:find(name) end

---@param id integer
---@return boolean
function handle:is_added(id) end

---@param id integer
---@return boolean
function handle:is_special(id) end

---They may be part of a character.
---@param id integer
---@return string
function handle:token_bytes(id) end

---What tokenizer.json's post-processor puts before a text.
---@return integer[]
function handle:start_ids() end

function handle:close() end

---@param path string a tokenizer.json
---@return qhost.TokenizerHandle
function native.load(path) end

---Replaces ill-formed UTF-8 with U+FFFD.
---@param text string
---@return string
function native.repair(text) end

---@param text string
---@param upper boolean
---@return string
function native.change_case(text, upper) end

---Where `part` first occurs at or after `from`, in linear time.
---@param text string
---@param part string
---@param from integer
---@return integer?
function native.search(text, part, from) end

return native
