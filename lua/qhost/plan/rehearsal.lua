-- `qhost plan --rehearse`: times one rank's share of decoding and training, beside the lower bounds of costs.lua.
local clock = require("qhost.native.system").clock
local drafts = require "qhost.plan.drafts"
local internals = require "qhost.model.internals"
local random = require "qhost.random"
local routes = require "qhost.plan.routes"
local stand_in = require "qhost.native.stand_in"
local tables = require "qhost.tables"
local traffic = require "qhost.plan.traffic"
local usage = require "qhost.usage"

local rehearsal = {}

local FORMS = {
  train = "SEQUENCESxTOKENS",
  groups = "PROMPTSxSAMPLESxPROMPT_TOKENSxNEW_TOKENS",
  decode = "PROMPTSxSAMPLESxPROMPT_TOKENS",
}
local FEW_STEPS, MANY_STEPS = 9, 41 -- a decoding step is what one more token adds
local LONG_SECONDS = 4 -- a first run that takes longer isn't repeated, since warming up is a small part of it
local MAX_ROWS, PADDING_ROWS = 2 ^ 16, 256 -- of a pass that holds several sequences

---@class qhost.Workload
---@field kind "train"|"groups"|"decode"
---@field shape string
---@field prompts integer
---@field samples integer of each prompt
---@field length integer of a prompt
---@field new integer tokens after it; a plain training sequence has only these

---@class qhost.Timing: qhost.Workload
---@field seconds number measured
---@field floor_seconds number
---@field tokens_per_s number a shared prompt counts once
---@field experts_hit number of this rank's, in a layer
---@field waiting_seconds number computed: what each layer's busiest rank adds
---@field communication_seconds number computed
---@field optimizer_seconds? number a part of `seconds`
---@field prefill_seconds? number
---@field draft_rounds? qhost.DraftRound[]
---@field cache_homes? integer the ranks that divided the cache

---@param kind "train"|"groups"|"decode"
---@param shape string
---@return qhost.Workload
local function parse_shape(kind, shape)
  local sizes = { shape:match("^" .. FORMS[kind]:gsub("[%u_]+", "([1-9]%%d*)") .. "$") }
  if #sizes == 0 then usage.fail("%s= takes shapes like %s, got '%s'", kind, FORMS[kind], shape) end
  for i, size in ipairs(sizes) do
    sizes[i] = tonumber(size)
  end
  if kind == "train" then sizes = { sizes[1], 1, 0, sizes[2] } end
  local w = {
    kind = kind,
    shape = shape,
    prompts = sizes[1],
    samples = sizes[2],
    length = sizes[3],
    new = sizes[4] or 0,
  }
  if w.prompts * w.samples * (w.length + w.new) > 2 ^ 26 then
    usage.fail("%s=%s has over 2^26 tokens", kind, shape)
  end
  if kind == "train" and w.new < 2 then usage.fail("train=%s needs at least 2 tokens", shape) end
  return w
end

---The shapes that the settings name, or by default the planned step and 16 samples of a prompt.
---@param settings qhost.PlanSettings
---@param rehearsing? boolean
---@return qhost.Workload[]
function rehearsal.workloads(settings, rehearsing)
  local has_drafts, work = #drafts.parse(settings.drafts) > 0, {}
  if has_drafts and not rehearsing then usage.fail "drafts= needs --rehearse" end
  for _, kind in ipairs { "train", "groups", "decode" } do
    for shape in settings[kind]:gmatch "[^,%s]+" do
      if not rehearsing then usage.fail("%s= needs --rehearse", kind) end
      work[#work + 1] = parse_shape(kind, shape)
    end
  end
  if has_drafts and #work > 0 and work[#work].kind ~= "decode" then usage.fail "drafts= needs decode=" end
  if #work > 0 then return work end
  return {
    parse_shape("train", ("1x%d"):format(settings.tokens)),
    parse_shape("decode", ("1x16x%d"):format(math.min(settings.tokens, 512))),
  }
end

---Draws ids from those that have embeddings on this rank.
---@param base qhost.Model
---@return fun(count: integer, prefix?: integer[]): integer[]
function rehearsal.token_source(base)
  local rng, last = random.new(1), math.floor((base.vocab_size - 1) / base.parallel.tp)
  return function(count, prefix)
    local tokens = tables.slice(prefix or {})
    for _ = 1, count do
      tokens[#tokens + 1] = rng:integer(0, last)
    end
    return tokens
  end
end

---@param work fun()
---@return number seconds
local function timed(work)
  local start = clock()
  work()
  return clock() - start
end

---@param w qhost.Workload
---@return integer
local function distinct_tokens(w) return w.prompts * (w.length + w.samples * w.new) end

---@class qhost.Bench
---@field policy qhost.Policy
---@field costs qhost.Costs
---@field tokens fun(count: integer, prefix?: integer[]): integer[]
---@field route fun(rows: integer): qhost.ExpertLoad, qhost.ExpertLoad, integer the loads, and their rows

---@param bench qhost.Bench
---@param w qhost.Timing
local function time_training(bench, w)
  local costs, batch, mask = bench.costs, {}, {}
  for i = 1, w.length + w.new do
    mask[i] = i > math.max(w.length, 1) and 1 or 0
  end
  for _ = 1, w.prompts do
    local prompt = bench.tokens(w.length)
    for _ = 1, w.samples do
      batch[#batch + 1] = { tokens = bench.tokens(w.new, prompt), mask = mask }
    end
  end
  local tokens = distinct_tokens(w)
  local own, busiest, routed = bench.route(tokens)
  local function backward()
    bench.policy:backward(batch, function(t) return -t.logp:sum() / t.total_tokens end)
  end
  local seconds = timed(backward)
  if seconds < LONG_SECONDS then seconds = timed(backward) end
  w.optimizer_seconds = timed(function() bench.policy:step { lr = 0 } end)
  w.seconds = seconds + w.optimizer_seconds

  ---@param load qhost.ExpertLoad
  local function floor(load)
    local picks = costs.ep_replicas * load.picks / routed
    local completion = costs:training(w.length + 1, w.length + w.new, picks)
    return w.prompts * (costs:training(1, w.length, picks) + w.samples * completion)
  end
  w.tokens_per_s, w.experts_hit, w.floor_seconds = tokens / w.seconds, own.hit, floor(own)
  w.waiting_seconds = w.seconds * (floor(busiest) / w.floor_seconds - 1)
  w.communication_seconds = traffic.seconds(
    costs,
    { rows = tokens, is_sparse = w.length + w.new - 1 > costs.most_keys, training = true },
    costs.settings
  )
end

---@param bench qhost.Bench
---@param w qhost.Timing
local function time_decoding(bench, w)
  local costs, prompts, sequences = bench.costs, {}, w.prompts * w.samples
  for i = 1, w.prompts do
    prompts[i] = bench.tokens(w.length)
  end
  ---@param steps integer
  local function sample(steps)
    return timed(
      function()
        bench.policy:sample(
          prompts,
          { n = w.samples, max_tokens = steps, ignore_eos = true, speculate = false }
        )
      end
    )
  end
  bench.route(w.prompts * w.length)
  local first = sample(MANY_STEPS) -- later calls find the prompts in the cache
  local again = sample(MANY_STEPS)
  local own, busiest = bench.route(sequences)
  local steps = {}
  for i = 1, again < LONG_SECONDS / 8 and 3 or 1 do
    local few = sample(FEW_STEPS)
    steps[i] = (sample(MANY_STEPS) - few) / (MANY_STEPS - FEW_STEPS)
  end
  table.sort(steps)
  w.seconds, w.prefill_seconds = steps[math.ceil(#steps / 2)], math.max(first - again, 0)
  w.tokens_per_s, w.experts_hit = sequences / w.seconds, own.hit
  w.cache_homes = internals.sampler(bench.policy).engine.handle:counts().homes
  w.floor_seconds =
    costs:decoding(w.prompts, w.samples, w.length, (FEW_STEPS + MANY_STEPS) / 2, own.hit, w.cache_homes)
  w.waiting_seconds = costs:reading((busiest.hit - own.hit) * costs.bytes.expert)
  local pass =
    { rows = sequences, is_sparse = w.length + MANY_STEPS > costs.most_keys, has_homes = w.cache_homes > 1 }
  w.communication_seconds = traffic.seconds(costs, pass, costs.settings)
  for i, count in ipairs(drafts.parse(costs.settings.drafts)) do
    w.draft_rounds = w.draft_rounds or {}
    local load = bench.route(sequences * (1 + count)) -- each draft is a row, with a route of its own
    w.draft_rounds[i] = drafts.time(bench.policy, prompts, w, count, load.hit)
  end
end

---A GRPO step that samples the shape `decode`, and trains at the pace of `groups`.
---@param costs qhost.Costs
---@param decode qhost.Timing
---@param groups qhost.Timing
---@return table<string, any>
local function estimate_step(costs, decode, groups)
  local p, n, length, new = decode.prompts, decode.samples, decode.length, groups.new
  local batches = p * (length + n * new) / distinct_tokens(groups) / costs.replicas
  local longer_caches = costs:decoding(p, n, length, new / 2, decode.experts_hit, decode.cache_homes)
    - decode.floor_seconds
  local step = {
    shape = ("%sx%d"):format(decode.shape, new),
    sampling_seconds = decode.prefill_seconds + new * (decode.seconds + math.max(longer_caches, 0)),
    training_seconds = batches * (groups.seconds - groups.optimizer_seconds) + groups.optimizer_seconds,
  }
  step.seconds = step.sampling_seconds + step.training_seconds
  for _, key in ipairs { "waiting_seconds", "communication_seconds" } do
    step[key] = new * decode[key] + batches * groups[key]
    step.seconds = step.seconds + step[key]
  end
  return step
end

---@param policy qhost.Policy
---@param handle qhost.ModelHandle its base's
---@param costs qhost.Costs
---@param work qhost.Workload[]
---@return table<string, any>
function rehearsal.run(policy, handle, costs, work)
  if #drafts.parse(costs.settings.drafts) > 0 and not handle:describe().has_mtp then
    usage.fail "drafts= needs a model with an MTP layer"
  end
  local most_rows = 0
  for _, w in ipairs(work) do
    local rows = math.max(distinct_tokens(w), w.prompts * w.samples * (1 + drafts.MOST))
    most_rows = math.max(most_rows, math.min(rows, MAX_ROWS), w.length + w.new)
  end
  local bench = { policy = policy, costs = costs, tokens = rehearsal.token_source(policy.model) }
  function bench.route(rows)
    rows = math.min(rows, most_rows)
    local picks, own, busiest = routes.draw(costs, rows, most_rows + PADDING_ROWS)
    if #picks > 0 then stand_in.force_routes(handle, picks, most_rows + PADDING_ROWS) end
    return own, busiest, rows
  end

  local last = {}
  for _, w in ipairs(work) do
    ---@cast w qhost.Timing
    (w.kind == "decode" and time_decoding or time_training)(bench, w)
    last[w.kind] = w
  end
  local training = last.groups or last.train
  return {
    timings = work,
    held_experts = costs.held_experts,
    step_seconds = training and training.seconds,
    decode_seconds = last.decode and last.decode.seconds,
    grpo_step = last.decode and last.groups and estimate_step(costs, last.decode, last.groups),
    includes_communication = false,
  }
end

---@param seconds number
---@return string
local function duration(seconds)
  return seconds < 1 and ("%.2f ms"):format(1000 * seconds) or ("%.2f s"):format(seconds)
end

---@param result table<string, any> of rehearsal.run
---@param settings qhost.PlanSettings
function rehearsal.print(result, settings)
  local routing = settings.skew == 0 and "even routing" or ("routing of skew %g"):format(settings.skew)
  print(
    ("\nrehearsed on one device, excluding communication, with %s: %.2f GiB"):format(
      routing,
      result.measured_gib
    )
  )
  local line = "  %-26s %10s %10s %9s %12s %10s | %12s %13s"
  print(
    line:format(
      "",
      "a step",
      "its floor",
      "tokens/s",
      "experts hit",
      "prefill",
      "busiest rank",
      "communication"
    )
  )
  for _, w in ipairs(result.timings) do
    print(
      line:format(
        w.kind .. " " .. w.shape,
        duration(w.seconds),
        duration(w.floor_seconds),
        ("%.0f"):format(w.tokens_per_s),
        ("%.1f of %d"):format(w.experts_hit, result.held_experts),
        w.prefill_seconds and duration(w.prefill_seconds) or "",
        "+" .. duration(w.waiting_seconds),
        "+" .. duration(w.communication_seconds)
      )
    )
  end
  print(
    ("Floors and the last two columns are computed, from %g TB/s, %g TFLOP/s and links of %g GB/s, or %g between nodes."):format(
      settings.copy_tb_s,
      settings.matmul_tflops,
      settings.link_gb_s,
      settings.network_gb_s
    )
  )
  drafts.print(result.timings)
  local step = result.grpo_step
  if not step then return end
  print(("\nA GRPO step of %s on all the ranks, estimated: %s"):format(step.shape, duration(step.seconds)))
  for _, part in ipairs {
    { "sampling", step.sampling_seconds, "from the steps above, and the reading of longer caches" },
    { "training", step.training_seconds, "from the step above" },
    { "busiest rank", step.waiting_seconds, "computed" },
    { "communication", step.communication_seconds, "computed" },
  } do
    print(("  %-14s %10s  %s"):format(part[1], duration(part[2]), part[3]))
  end
end

return rehearsal
