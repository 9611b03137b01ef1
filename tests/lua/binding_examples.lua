-- A good call of each binding, for bindings_test.lua: "module.function", or "kind of handle:method".
--
-- `make` returns fresh arguments. A rule, by an argument's number or a field's name, narrows what is tried there:
--   any      every value is legal
--   small    no large number, since it would wait that long, or make that much
--   address  no other string or number, so that nothing outside the test is ever named
local ffi = require "ffi"
local t = require "tests.lua.testing"

ffi.cdef [[
  int openpty(int *master, int *slave, char *name, const void *settings, const void *size);
  int dup(int descriptor);
  int dup2(int from, int to);
  int close(int descriptor);
  long write(int descriptor, const char *bytes, size_t size);
]]

local native = setmetatable({}, { __index = function(_, name) return require("qhost.native." .. name) end })
local files = native.files

-- stylua: ignore
local CONFIG = {
  model_type = "qwen3_moe", vocab_size = 8, hidden_size = 16, intermediate_size = 16, moe_intermediate_size = 16,
  num_hidden_layers = 1, num_attention_heads = 1, num_experts = 2, num_experts_per_tok = 1, max_position_embeddings = 32,
}
-- A cartridge that jumps to its own start for ever.
local ROM = "NES\26\1\1"
  .. ("\0"):rep(10)
  .. "\76\0\128"
  .. ("\0"):rep(2 ^ 14 - 9)
  .. ("\0\128"):rep(3)
  .. ("\0"):rep(2 ^ 13)

return function(folder)
  local calls, opened, count = {}, {}, 0

  local function add(name, make, rules)
    calls[name] = rules or {}
    calls[name].make = make or function() end
  end

  local function kept(handle, ...)
    opened[#opened + 1] = handle
    return handle, ...
  end

  local function close_all()
    for _, handle in ipairs(opened) do
      handle:close()
    end
    opened = {}
    collectgarbage() -- what the calls themselves have opened
  end

  local function new_path()
    count = count + 1
    return ("%s/%d"):format(folder, count)
  end
  local function new_file() return t.write(new_path(), '{"a":1}\n') end

  -- Arrays.
  local function pair() return native.array.from_list { 1, 2 } end
  local function triple() return native.array.zeros(3) end
  add("array.zeros", function() return 2 end)
  add("array.from_list", function() return { 1, 2 } end, { "any" })
  add("array.masked", function() return { 1, 2 }, { 0, 1 }, 2 end, { "any", "any" })
  add("array.concat", function() return { pair(), triple() } end)
  add("array.by_token", function() return pair(), 1, 2 end)
  add("array.recycle", function() return native.array.zeros(5000) end)
  add("array.floats", pair)
  add("array.first_not_finite", pair)
  add("array.add_sums", function() return pair(), triple(), pair() end)
  add("array.add_repeated", function() return triple(), pair(), pair() end)
  add("array.sum", function() return pair(), pair(), pair() end)
  add("array.distance", function() return pair(), pair() end)
  add("array.apply", function() return "add", pair(), 1 end)
  add("array.add_gradients", function() return "add", 1, 1, pair(), pair(), pair(), pair() end)

  -- Models.
  local base = folder .. "/model"
  require("qhost.tokenizer").write_byte_level(base)
  require("qhost.json").write(base .. "/config.json", CONFIG)
  local description = require("qhost.json").encode(select(2, require "qhost.model.declare"(base)).description)
  local function declared() return kept(native.model.declare(description)) end
  local function placement() return require("qhost.model").placement(nil, "cpu") end
  local function model()
    local handle = declared()
    handle:load(1, {}, placement())
    return handle
  end
  local function shape() return { { module = 2, rank = 2, scale = 1 } }, { shared_outer = false } end
  local function adapter(of) return kept(native.adapter.create(of or model(), shape())) end
  local function tokenizer() return kept(native.tokenizer.load(base .. "/tokenizer.json")) end
  local factors = base .. "/adapter_model.safetensors"
  t.write(base .. "/adapter_config.json", '{"r":2,"lora_alpha":2}')
  declared():export(1, {}, base, 2 ^ 30)
  adapter():write("masters", factors, "f32")

  add("model.declare", function() return description end)
  add("model:modules", declared)
  add("model:has_own_head", function() return declared(), base, "lm_head.weight" end)
  add("model:describe", model)
  add("stand_in.force_selections", function() return model(), { 0, 1 }, 2, 1 end)
  add("stand_in.shares", model)
  add("stand_in.links", model)
  add("stand_in.force_routes", function() return model(), "\1\0\0\0", 1 end)
  add("model:load", function() return declared(), base, { 2 }, placement() end)
  add("model:export", function() return declared(), 1, { 2 }, folder, 2 ^ 30 end)
  add("model:merge", function() return declared(), base, factors, "f32", folder, 2 ^ 30 end)
  add("routes.size", declared)
  add("routes.split", function() return declared(), "AQAAAA==", 0, 2, 2 end)
  add("routes.decode_base64", function() return "YQ==", 1 end)

  local function device() return kept(native.doctor.open "cpu") end
  add("device:time_collective", function() return device(), "all-gather", 64 end, { [3] = "small" })
  add("ranks.describe")
  add("interrupt.allow", function() return 1 end)
  add("doctor.survey")
  add("doctor.open", function() return "cpu" end)
  add("device:describe", device)
  add("device:check_operations", function() return device(), "weights/" end)
  add("device:check_collectives", device)

  add("adapter.create", function() return model(), shape() end)
  add("adapter.survey", function() return model(), factors end)
  add("policy:seed", function() return adapter(), 1 end)
  add("policy:snapshot", adapter)
  add("policy:version", adapter)
  add("policy:check", function() return adapter(), factors end)
  add("policy:read", function() return adapter(), "masters", factors end)
  add("policy:write", function() return adapter(), "gradient", new_path(), "bf16", false, (shape()) end)
  local function save_request() return adapter(), { masters = new_path() }, new_path(), true end
  local function save(is_started)
    local handle = kept(adapter().open_save(save_request()))
    if is_started then handle:start() end
    return handle
  end
  save(true) -- so that its kind of handle is known
  add("policy:open_save", save_request)
  add("save:start", save)
  add("save:is_done", function() return save(true) end)
  add("save:finish", function() return save(true) end)
  add("adapter.checksum", function() return factors end)
  add("policy:lend", function() return (adapter()) end)
  add("policy:discard", function() return adapter(), "gradient" end)

  local function loop_arguments()
    local of = model()
    local sequence =
      { tokens = { 1, 2 }, mask = { 0, 1 }, allowed = { 2 }, temperature = 1, routes = { "\1\0" } }
    return of, adapter(of), { sequence }, { training = true, row_limit = 0, recompute = true }
  end
  local function trained()
    local of, policy, batch, options = loop_arguments()
    local loop = kept(native.micro_batches.begin(of, policy, batch, options))
    loop:forward()
    return loop, policy, of
  end
  local function step_options()
    return {
      adam_step = 1,
      lr = 0.1,
      max_grad_norm = 1,
      weight_decay = 0,
      beta1 = 0.9,
      beta2 = 0.9,
      eps = 1e-8,
    }
  end
  add("micro_batches.begin", loop_arguments)
  add("micro-batch loop:forward", function() return kept(native.micro_batches.begin(loop_arguments())) end)
  local ONE = native.array.floats(native.array.from_list { 1 })
  add("micro-batch loop:likeliest", function() return (trained()) end)
  add("micro-batch loop:backward", function() return trained(), ONE, ONE end)
  add("policy:step", function()
    local loop, policy = trained()
    loop:backward(ONE, ONE)
    return policy, step_options()
  end)

  local function order(of)
    of = of or model()
    -- stylua: ignore
    return kept(native.sampler.create(of)), adapter(of), { { 1 } }, {
      n = 2, max_tokens = 2, temperature = 1, top_k = 0, top_p = 1, seed = 1, stream = 0, with_likeliest = true,
      stop_ids = { 1 }, stop_strings = { "a" }, tokenizer = tokenizer(), allowed = { 2 },
    }
  end
  local function busy_sampler(of)
    local sampler, policy, prompts, options = order(of)
    sampler:submit(policy, prompts, options)
    return sampler, policy, options.tokenizer
  end
  add("sampler.create", model)
  add("model or policy:submit", function()
    local sampler, policy, prompts, options = order()
    return sampler, policy, prompts, options, { 1, 0 }
  end)
  add("model or policy:forget", function()
    local sampler, policy, prompts, options = order()
    sampler:abort(sampler:submit(policy, prompts, options, { 1, 0 }))
    return sampler, 1
  end)
  add("model or policy:advance", function() return busy_sampler(), 1 end)
  add("model or policy:abort", function() return busy_sampler(), 1 end)
  add("model or policy:counts", function() return (busy_sampler()) end)
  add("model or policy:mtp_drafts", function() return (busy_sampler()) end)
  add("model or policy:flush", function() return (busy_sampler()) end)
  add("model or policy:reserve", function() return (order()), { context = 4, n = 1, cache_tokens = 16 } end)

  local function outlive_parents()
    local loop, policy, of = trained()
    local sampler, sampled, stops = busy_sampler(of)
    for _, parent in ipairs { of, sampled, stops } do
      parent:close()
    end
    loop:backward(ONE, ONE)
    assert(policy:step(step_options()) >= 0)
    policy:close()
    t.equal(loop:forward(), nil)
    assert(select(2, sampler:advance(60, { { {}, {}, {}, {} } })) > 0)
    close_all()
  end

  -- Text.
  add("tokenizer.load", function() return base .. "/tokenizer.json" end)
  add("tokenizer.repair", function() return "a\255" end)
  add("tokenizer.change_case", function() return "é", true end)
  add("tokenizer.search", function() return "abc", "c", 1 end)
  add("tokenizer:encode", function() return tokenizer(), "é", true end)
  add("tokenizer:decode", function() return tokenizer(), { 97 } end)
  add("tokenizer:find", function() return tokenizer(), "a" end)
  add("tokenizer:encode_plain", function() return tokenizer(), "a" end)
  add("tokenizer:is_added", function() return tokenizer(), 1 end)
  add("tokenizer:is_special", function() return tokenizer(), 256 end)
  add("tokenizer:start_ids", tokenizer)
  add("tokenizer:token_bytes", function() return tokenizer(), 97 end)
  add("json.decode", function() return '{"a":[null,1.0,"\\u0000"]}', false, {}, {} end)

  -- Files.
  for _, name in ipairs { "exists", "is_folder", "remove", "sync", "size", "try_lock" } do
    add("files." .. name, new_file)
  end
  add("files.make_folder", new_path)
  add("files.free_space", function() return base end)
  add("files.list", function() return base end)
  add("files.fingerprint_model", function() return base end)
  add("files.read", function() return new_file(), 99 end)
  add("files.truncate", function() return new_file(), 1 end, { [2] = "small" })
  add("files.write", function() return new_path(), "a" end)
  add("files.rename", function() return new_file(), new_path() end)
  add("files.link", function() return new_file(), new_path() end)
  add("files.digest", function() return new_file(), "sha256", "a" end)

  local function records()
    local file = kept(native.records.open(new_file()))
    file:find "lines"
    return file
  end
  add("records.open", function() return new_file(), "a,b\n" end)
  add("records.glob", function() return base .. "/*.json" end)
  add("data file:head", records)
  add("data file:find", function() return records(), "rows", ",", 1 end)
  add("data file:record", function() return records(), 1 end)

  -- Any program can stand in for Python here.
  local function process() return kept(native.python.start("true", "")) end
  add("python.start", function() return "true", "" end, { "address" })
  add("python.wait", function() return { process() }, { process() }, 0 end)
  add("Python process:send", function() return process(), "a", 0 end)
  for _, name in ipairs { "receive", "ending", "tracebacks", "kill" } do
    add("Python process:" .. name, process)
  end

  -- The network. Requests go to a listener here, and end as soon as they have begun.
  local function listening() return { port = 0, loopback_only = true, connections = 4, idle_seconds = 600 } end
  local function listener() return kept(native.listener.open("127.0.0.1", listening())) end
  local function pool() return kept(native.http_pool.open(1)) end
  local function http_call(port)
    -- stylua: ignore
    return {
      id = 1, lane = 0, delay = 0, timeout = 600, max_reply_bytes = 9, method = "POST", token = "a",
      stall_timeout = 0, content_type = "a/b", body = "a", url = ("http://127.0.0.1:%d/"):format(port),
    }
  end
  local function request()
    local server, port = listener()
    local client = pool()
    client:start(http_call(port))
    local head
    repeat
      client:next(0)
      head = server:poll(0.001)[1]
    until head
    return server, head.request
  end
  local function with_request(...)
    local rest = { ... }
    return function()
      local server, id = request()
      return server, id, unpack(rest)
    end
  end
  local server, port = native.listener.open("127.0.0.1", listening())
  add("listener.open", function() return "127.0.0.1", listening() end, { "address", port = "small" })
  add("listener.secrets_match", function() return "a", "b" end)
  add("listener.real_path", new_file)
  add("listener.make_private_folder", new_path)
  add("listener:poll", function() return listener(), 0 end, { [2] = "small" })
  add("listener:read_body", request)
  add("listener:backlog", request)
  add("listener:hang_up", request)
  add("listener:respond", with_request(200, { Name = "a" }, "a"))
  add("listener:write", with_request("a", true))
  add("http_pool.open", function() return 1 end)
  add("HTTP pool:start", function() return pool(), http_call(port) end, { url = "address" })
  add("HTTP pool:cancel", function() return pool(), 1 end)
  add("HTTP pool:next", function() return pool(), 0 end, { [2] = "small" })

  local function local_listener()
    local name = new_path():match "%d+$"
    return kept(native.socket.listen(folder, name)), name
  end
  local function connection() return kept(native.socket.connect(folder, select(2, local_listener()))) end
  add("socket.listen", function() return folder, new_path():match "%d+$" end)
  add("socket.connect", function() return folder, select(2, local_listener()) end)
  add("socket.wait", function() return { connection() }, 0 end, { [2] = "small" })
  add("socket:accept", function() return (local_listener()) end)
  add("socket:send", function() return connection(), "a" end)
  add("socket:receive", connection)
  add("socket:call", function() return connection(), os.clock end)

  -- The process.
  add "ranks.place"
  add("ranks.launch", function() return 1, "cpu" end, { "small" })
  add("ranks.call", function() return type, "message" end)
  add("ranks.serve", function() return type end, { ends_with = "rank 0 makes the calls, and serves none" })
  add("interrupt.set_action", function() return "exit" end)
  add("interrupt.defer_stops", function() return false, print end)
  add "interrupt.pending_stop"
  add "program.sources"
  add "program.path"
  add "system.clock"
  add "system.working_folder"
  add("system.setenv", function() return "QHOST_TEST", "a" end)
  add "system.process_name"
  add "system.random_state"
  add("system.set_random_state", native.system.random_state)
  add("system.sleep", function() return 0 end, { "small" })

  local function bar() return kept(native.progress.new "a") end
  add("progress.new", function() return "a", 2 end)
  add("progress.say", function() return "a" end)
  add "progress.clear"
  add "progress.is_live"
  add("progress line:update", function() return bar(), 1, "a" end)
  add("progress line:finish", bar)

  -- The editor opens only on a terminal, so stdin becomes one, and stdout does for a moment.
  local ends = ffi.new "int[2]"
  assert(ffi.C.openpty(ends, ends + 1, nil, nil, nil) == 0 and ffi.C.dup2(ends[1], 0) == 0)
  local function editor()
    local stdout = ffi.C.dup(1)
    ffi.C.dup2(ends[1], 1)
    local handle = kept(native.editor.open(new_path()))
    ffi.C.dup2(stdout, 1)
    ffi.C.close(stdout)
    return handle
  end
  editor()
  add("editor.open", new_path)
  add "editor.shows_output"
  add("line editor:read", function()
    local handle = editor()
    ffi.C.write(ends[0], "a\n", 2)
    return handle, "> ", type
  end)

  local unreachable, rom = {}, t.write(folder .. "/rom.nes", ROM)
  local core = ("/usr/lib/%s-linux-gnu/libretro/nestopia_libretro.so"):format(
    jit.arch == "x64" and "x86_64" or "aarch64"
  )
  local function emulator()
    close_all() -- only one may be open
    return kept(native.libretro.open(core, rom))
  end
  add("libretro.open", function()
    close_all()
    return core, rom
  end, { "address" })
  add("emulator:run", function() return emulator(), 1 end)
  add("emulator:ram", emulator)
  add("emulator:save_state", emulator)
  add("emulator:film", function() return emulator(), { 1 } end)
  add("emulator:load_state", function()
    local handle = emulator()
    return handle, handle:save_state()
  end)
  if not files.exists(core) then
    calls["libretro.open"] = "libretro-nestopia isn't installed"
    unreachable = { run = true, ram = true, save_state = true, load_state = true, film = true }
  end

  return {
    calls = calls,
    unreachable = unreachable,
    other_handle = files.try_lock(new_path()),
    server = server, -- kept open
    close_all = close_all,
    outlive_parents = outlive_parents,
  }
end
