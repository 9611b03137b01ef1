-- Multimodal models, whose config keeps a text model's settings in `text_config`. qhost runs only that model.
local tables = require "qhost.tables"

local wrapper = {}

local PREFIX = "model.language_model."

---transformers writes the older names, and has the newer ones in memory, so PEFT's keys do too.
local RENAMED = {
  { from = "language_model.model.", to = PREFIX },
  { from = "language_model.lm_head", to = "lm_head" },
}

local OTHER_PARTS = {
  "*audio_tower.*",
  "*image_newline",
  "*mm_projector.*",
  "*multi_modal_projector.*",
  "*vision_model.*",
  "*vision_tower.*",
  "*visual.*",
  "mtp.*",
}

---@param config qhost.ModelConfig
---@return qhost.ModelConfig
function wrapper.text_config(config)
  local text = config:section "text_config"
  text:default { quantization_config = config.quantization_config }
  text.tie_word_embeddings = config:flag("tie_word_embeddings", false) or text.tie_word_embeddings
  return text
end

---@param name string a module's, as a checkpoint or its config has it
---@return string
function wrapper.current_name(name)
  for _, renamed in ipairs(RENAMED) do
    if name:sub(1, #renamed.from) == renamed.from then return renamed.to .. name:sub(#renamed.from + 1) end
  end
  return name
end

---@param name any
---@return any
local function move_inside(name)
  if type(name) == "table" then name.name = move_inside(name.name) end
  if type(name) ~= "string" or name:sub(1, #PREFIX) == PREFIX then return name end
  return (name:gsub("^model%.", PREFIX))
end

---Puts a text model's description where a wrapper has it.
---@param description qhost.Description
function wrapper.enclose(description)
  for _, key in ipairs { "embedding", "layers", "norm" } do
    description[key] = move_inside(description[key])
  end
  local renamed = {}
  for _, renaming in ipairs(description.renamed or {}) do
    if renaming.from ~= PREFIX then renamed[#renamed + 1] = renaming end -- that one is for a model out of its wrapper
  end
  description.renamed = #renamed > 0 and renamed or RENAMED
  description.ignored = tables.extend(description.ignored or {}, OTHER_PARTS)
end

return wrapper
