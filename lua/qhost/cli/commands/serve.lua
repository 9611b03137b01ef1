local common_settings = require "qhost.common_settings"
local files = require "qhost.files"
local ranks = require "qhost.ranks"
local setting = require "qhost.setting"
local usage = require "qhost.usage"

local SETTINGS = {
  quantize = setting.new(false, { choices = { "nvfp4" }, help = "nvfp4 quantizes on load" }),
  max_memory_gib = setting.new(0, { min = 0, help = "leaves the rest of a GPU to others" }),
  context = setting.new(32768, { type = "integer", min = 2, help = "tokens of a prompt and its completion" }),
  cache_tokens = setting.new(false, { type = "integer", min = 1, help = "the KV cache of each replica" }),
  max_queue = setting.new(2048, { type = "integer", min = 1, help = "completions, running or waiting" }),
  max_adapters = setting.new(8, { type = "integer", min = 0, help = "in memory" }),
  max_body_mib = setting.new(8, { min = 0.001, max = 1024, help = "of a JSON request" }),
  max_upload_gib = setting.new(64, { min = 0, max = 2 ^ 20, help = "of an adapter's tensors" }),
  max_connections = setting.new(4096, { type = "integer", min = 1, max = 2 ^ 16, help = "open at once" }),
  idle_seconds = setting.new(60, { type = "integer", min = 1, max = 2 ^ 20, help = "of a client's silence" }),
}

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
  settings = SETTINGS,
  flags = {
    ["--port"] = parse_port,
    ["--host"] = tostring,
    ["--adapter"] = parse_adapter,
    ["--adapters"] = parse_folder,
    ["--api-key-file"] = tostring,
  },
  run = function(operands, parsed, settings)
    for key in pairs(common_settings.given) do
      if key ~= "exact" and key ~= "family" and key ~= "speculate" and key ~= "max_memory_gib" then
        usage.fail("%s= is a setting of recipes, not of qhost serve", key)
      end
    end
    local flags = parsed.flags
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
