-- Samples the turns of many episodes, each of which is a task that extends its own sequence.
--
-- A local policy takes each turn when it is ready, with a seed that depends only on the episode and the turn. In
-- lockstep, and for any other policy, the turns wait for each other and go in one call of the sampler.
local inference = require "qhost.model.inference"
local internals = require "qhost.model.internals"
local phases = require "qhost.phases"
local random = require "qhost.random"
local tables = require "qhost.tables"
local tasks = require "qhost.tasks"

local turns = {}

local SLICE_SECONDS = 0.01 -- of sampling, between looks at the tools
local TURNS_PER_EPISODE = 2 ^ 24 -- each turn has its own stream of random numbers

---Appends a turn to the sequence, and sets its `text` and `finish` to that turn's. Between calls, the
---caller may only append to its tokens.
---@alias qhost.Generate fun(sequence: qhost.Sequence)

---@class qhost.Turn: qhost.Pending
---@field sequence qhost.Sequence
---@field episode { number: integer } the engine's key
---@field stream integer
---@field request? qhost.SampleRequest
---@field is_sampled? boolean
local Turn = {}
Turn.__index = Turn

function Turn:done() return self.is_sampled or false end

---Extends `sequence` to match `sample`, whose prompt it was. It reads only the new entries of per-token lists.
---@param sequence qhost.Sequence
---@param sample qhost.Sequence
local function extend_from_sample(sequence, sample)
  for name, value in pairs(sample) do
    local own = sequence[name]
    if name ~= "allowed" and type(own) == "table" and type(value) == "table" and #value == #sample.tokens then
      for i = math.max(#own, 1), #value do
        own[i] = own[i] or value[i] -- the last token had no route yet
      end
    else
      sequence[name] = value
    end
  end
end

---@param sequence qhost.Sequence
---@param tokens integer[]
---@param logp? number[]
function turns.append(sequence, tokens, logp)
  local length = #sequence.tokens
  sequence.mask, sequence.sample_logp = sequence.mask or {}, logp and (sequence.sample_logp or {})
  for i = #sequence.mask + 1, length + #tokens do
    sequence.mask[i] = i > length and 1 or 0
    if logp then sequence.sample_logp[i] = logp[i - length] or 0 end
  end
  table.move(tokens, 1, #tokens, length + 1, sequence.tokens)
end

---@param policy table
---@param opts qhost.SampleOptions
---@return fun(ready: qhost.Turn[]): boolean step as in by_engine
local function by_calls(policy, opts)
  return function(ready)
    if #ready == 0 then return false end
    local prompts = {}
    for i, turn in ipairs(ready) do
      prompts[i] = tables.slice(turn.sequence.tokens)
    end
    for i, group in ipairs(policy:sample(prompts, opts)) do
      extend_from_sample(ready[i].sequence, group[1])
      ready[i].is_sampled = true
    end
    return true
  end
end

---Drives the policy's engine, so that a turn costs only its own tokens.
---@param policy table a policy, a model or a snapshot
---@param opts qhost.SampleOptions
---@param in_lockstep boolean
---@return fun(ready: qhost.Turn[]): boolean step starts those, and returns whether it had anything to sample
local function by_engine(policy, opts, in_lockstep)
  local model, sampler = policy.model or policy, internals.sampler(policy) ---@cast model qhost.Model
  local engine, o, running = sampler.engine, inference.engine_options(model, opts), {}
  if not (in_lockstep or opts.seed) then
    sampler.calls = sampler.calls + 1
    o.seed = random.new(sampler.seed, "episodes", sampler.calls):integer(0, 2 ^ 31)
  end
  engine:abort_all() -- what an interrupted call left

  ---@param list qhost.Turn[]
  ---@return qhost.SampleRequest
  local function submit(list)
    local prompts, episodes = {}, {}
    for i, turn in ipairs(list) do
      prompts[i], episodes[i] = turn.sequence.tokens, turn.episode
    end
    o.stream = list[1].stream
    if in_lockstep and not opts.seed then -- the seeds of policy:sample
      sampler.calls = sampler.calls + 1
      o.seed, o.stream = sampler.seed, sampler.calls
    end
    return engine:submit(sampler.adapter, prompts, o, episodes)
  end

  ---@param turn qhost.Turn
  ---@param completion qhost.Completion
  local function finish(turn, completion)
    turns.append(turn.sequence, completion.tokens, completion.logp)
    inference.describe(model, turn.sequence, completion, o)
    turn.is_sampled = true
  end

  return function(ready)
    local stop_timing = phases.start "sampling"
    for _, turn in ipairs(in_lockstep and { ready[1] } or ready) do
      running[#running + 1] = { turns = in_lockstep and ready or { turn } }
    end
    for _, job in ipairs(running) do
      -- A tool that samples from this policy aborts the others. Their seeds give the same tokens again.
      if not (job.request and engine.requests[job.request.id]) then job.request = submit(job.turns) end
    end
    local jobs = running
    running = {}
    if #jobs > 0 then engine:advance(SLICE_SECONDS) end
    for _, job in ipairs(jobs) do
      if job.request.failure then error(job.request.failure, 0) end
      if job.request.unfinished > 0 then running[#running + 1] = job end
      for i, turn in ipairs(job.request.unfinished == 0 and job.turns or {}) do
        finish(turn, job.request.completions[i])
      end
    end
    return stop_timing(#jobs > 0)
  end
end

---Plays `count` episodes to their ends.
---@param policy table anything with `sample`
---@param opts qhost.SampleOptions of a turn
---@param count integer
---@param play fun(episode: integer, generate: qhost.Generate)
---@param in_lockstep? boolean so that episodes which share some state always meet it in the same order
function turns.play(policy, opts, count, play, in_lockstep)
  local is_local = internals.sampler(policy)
    and not internals.rollouts(policy)
    and not rawget(policy, "sample")
  in_lockstep = in_lockstep or not is_local
  local step, ready = is_local and by_engine(policy, opts, in_lockstep) or by_calls(policy, opts), {}

  local function run_episode(number)
    local episode, stream = { number = number }, number * TURNS_PER_EPISODE
    play(number, function(sequence)
      stream = stream + 1
      local turn = setmetatable({ sequence = sequence, episode = episode, stream = stream }, Turn)
      ready[#ready + 1] = turn
      tasks.await(turn)
    end)
    if is_local then internals.sampler(policy).engine:forget(episode) end
  end

  tasks.run(count, run_episode, function(unfinished)
    local starting = {}
    if not in_lockstep or #ready == unfinished then
      starting, ready = ready, {}
      table.sort(starting, function(a, b) return a.episode.number < b.episode.number end)
    end
    return step(starting)
  end)
end

return turns
