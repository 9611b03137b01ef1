-- The environment variables of the Hugging Face hub, read as huggingface_hub reads them.
local fail = require "qhost.fail"
local files = require "qhost.files"

local settings = {}

local TRUE_VALUES = { ["1"] = true, on = true, yes = true, ["true"] = true }

---The first of these variables that is set and not empty.
---@param ... string
---@return string?
local function variable(...)
  for _, name in ipairs { ... } do
    local value = os.getenv(name)
    if value and value ~= "" then return value end
  end
  return nil
end

---@param path string
---@return string
local function expand_home(path)
  if not (path .. "/"):find "^~/" then return path end
  return (variable "HOME" or fail "can't find the Hugging Face cache: set HF_HOME or HOME") .. path:sub(2)
end

---@return string
local function home() return variable "HF_HOME" or (variable "XDG_CACHE_HOME" or "~/.cache") .. "/huggingface" end

---@return string
function settings.cache()
  return expand_home(variable("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE") or home() .. "/hub")
end

---@return string
function settings.endpoint()
  local endpoint = (variable "HF_ENDPOINT" or "https://huggingface.co"):gsub("/+$", "")
  if not endpoint:lower():find "^https?://" then fail "HF_ENDPOINT must start with https:// or http://" end
  return endpoint
end

---@return string?
function settings.token()
  local token = variable("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
  if not token then
    local found, path = pcall(expand_home, variable "HF_TOKEN_PATH" or home() .. "/token")
    token = found and files.exists(path) and files.read(path) or ""
  end
  return token:match "^%s*(%S.-)%s*$"
end

---@return boolean
function settings.is_offline()
  return TRUE_VALUES[(variable("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE") or ""):lower()] == true
end

---@return integer
function settings.stall_seconds()
  local text = variable "HF_HUB_DOWNLOAD_TIMEOUT" or "30"
  if not text:find "^[1-9]%d*$" then
    error("HF_HUB_DOWNLOAD_TIMEOUT must be whole seconds, got " .. text, 0)
  end
  return math.min(tonumber(text) --[[@as integer]], 86400)
end

return settings
