local common_settings = require "qhost.common_settings"
local files = require "qhost.files"
local launch = require "qhost.launch"
local options = require "qhost.options"
local ranks = require "qhost.ranks"
local usage = require "qhost.usage"

---@type table<string, qhost.Option>
local SETTINGS = {
  quantize = { type = "string|boolean", choices = { "nvfp4" }, default = false },
  max_memory_gib = { type = "number", min = 0, default = 0 },
  context = { type = "integer", min = 2, default = 32768 },
  cache_tokens = { type = "integer|boolean", min = 1, default = false },
  max_queue = { type = "integer", min = 1, default = 2048 },
  max_adapters = { type = "integer", min = 0, default = 8 },
  max_body_mib = { type = "number", min = 0.001, max = 1024, default = 8 },
  max_upload_gib = { type = "number", min = 0, max = 2 ^ 20, default = 64 },
  max_connections = { type = "integer", min = 1, max = 2 ^ 16, default = 4096 },
  idle_seconds = { type = "integer", min = 1, max = 2 ^ 20, default = 60 },
}

---@param overrides table<string, string>
---@return qhost.ServeSettings
local function read_settings(overrides)
  local defaults = {}
  for key, setting in pairs(SETTINGS) do
    defaults[key] = setting.default
  end
  launch.overrides = overrides
  local ok, settings =
    pcall(options.check, "serve", setmetatable(require "qhost.config"(defaults), nil), SETTINGS)
  if not ok then usage.fail("%s", settings) end
  for key in pairs(common_settings.given) do
    if key ~= "exact" then usage.fail("%s= is a setting of recipes, not of qhost serve", key) end
  end
  return settings
end

---@param text string
---@return integer
local function parse_port(text)
  local port = tonumber(text:match "^%d+$" or "-1") --[[@as integer]]
  if port < 0 or port > 65535 then usage.fail("--port takes a number from 0 to 65535, got '%s'", text) end
  return port
end

---@param text string
---@return string
local function parse_folder(text)
  if not files.is_folder(text) then usage.fail("there is no folder '%s'", text) end
  return text
end

---@param text string DIR or NAME=DIR
---@return { name: string, folder: string }
local function parse_adapter(text)
  local name, folder = text:match "^([^=/]+)=(.+)$"
  if files.is_folder(text) or not name then return { name = "adapter", folder = parse_folder(text) } end
  return { name = name, folder = parse_folder(folder) }
end

---An empty variable is an unset one, but an empty file is a mistake.
---@param path? string
---@return string?
local function read_key(path)
  local text = path and files.read(path) or os.getenv "QHOST_API_KEY" or ""
  if text == "" and not path then return nil end
  return text:match "^%s*([!-~]+)%s*$"
    or usage.fail("%s must hold one word of printable ASCII", path or "QHOST_API_KEY")
end

---@type qhost.Command
return {
  usage = "MODEL [--port N] [--host H] [--adapter DIR] [--adapters DIR] [--api-key-file F] [key=value ...]",
  summary = "sample over HTTP, for rollouts and OpenAI clients",
  operands = 1,
  takes_settings = true,
  flags = {
    ["--port"] = parse_port,
    ["--host"] = tostring,
    ["--adapter"] = parse_adapter,
    ["--adapters"] = parse_folder,
    ["--api-key-file"] = tostring,
  },
  run = function(operands, parsed)
    local flags, settings = parsed.flags, read_settings(parsed.overrides)
    local setup = {
      host = flags["--host"] or "127.0.0.1",
      port = flags["--port"] or 30000,
      key = read_key(flags["--api-key-file"]),
      folder = flags["--adapters"],
      adapter = flags["--adapter"],
    }
    if parsed.ranks then ranks.launch(parsed.ranks, parsed.device) end
    require("qhost.serve").run(operands[1], setup, settings)
  end,
}
