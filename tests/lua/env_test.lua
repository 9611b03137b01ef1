local files = require "qhost.files"
local fixtures = require "tests.lua.fixtures"
local json = require "qhost.json"
local q = require "qhost"
local t = require "tests.lua.testing"

local model = q.load "builtin:glm-mini"
local policy, tokenizer = model:lora { rank = 2 }, model.tokenizer

-- Ends after `length` steps, and pays the first byte of each action.
local Countdown = {}
Countdown.__index = Countdown
local function countdown(length) return setmetatable({ left = length }, Countdown) end
function Countdown:observe() return ("<%d>"):format(self.left) end
function Countdown:clone() return countdown(self.left) end
function Countdown:step(action)
  self.left = self.left - 1
  return action:byte() or 0, self.left == 0
end

-- A policy that can only sample, and notes what it was asked and what it wrote.
local function watched(before_each)
  local calls = {}
  local function sample(_, prompts, opts)
    if before_each then before_each() end
    local groups, call = policy:sample(prompts, opts), { prompts = prompts }
    for i, group in ipairs(groups) do
      call[i] = { unpack(group[1].tokens, #prompts[i] + 1) }
    end
    calls[#calls + 1] = call
    return groups
  end
  return { model = model, sample = sample }, calls
end

local function trained_tokens(sequence)
  local tokens = {}
  for i, id in ipairs(sequence.tokens) do
    if sequence.mask[i] == 1 then tokens[#tokens + 1] = id end
  end
  return tokens
end

local function check_ratios_start_at_one(sequences)
  local stats = model:lora({ rank = 2 }):backward(sequences, fixtures.cross_entropy)
  t.near(stats.logp_gap, 0, fixtures.tolerance(model))
end

t.test("without history, each turn sees one observation, and episodes share the sampler's calls", function()
  local proxy, calls = watched()
  local player = q.env.player(proxy, { buttons = { "a", "b" }, instructions = "Go: " })
  local episodes = player:play { countdown(1), countdown(3) }
  t.equal({ #calls, #calls[1].prompts, #calls[2].prompts }, { 3, 2, 1 })
  local sum = 0
  for i, frame in ipairs(episodes[2].frames) do
    t.equal(tokenizer:decode(episodes[2].turns[i].tokens), ("Go: <%d>%s"):format(4 - i, frame.action))
    t.equal({ frame.text, frame.reward }, { ("<%d>"):format(4 - i), frame.action:byte() })
    sum = sum + frame.reward
  end
  t.equal({ episodes[2].reward, episodes[2].finish }, { sum, "stop" })
end)

t.test("with history, an episode is one sequence whose observations are masked", function()
  local player = q.env.player(policy, { buttons = { "a", "b" }, history = true, instructions = "Go: " })
  local episode = player:play({ countdown(3) }, { temperature = 0.7 })[1]
  local a, b, c = episode.frames[1].action, episode.frames[2].action, episode.frames[3].action
  t.equal(#episode.turns, 1)
  t.equal(tokenizer:decode(episode.turns[1].tokens), ("Go: <3>%s<2>%s<1>%s"):format(a, b, c))
  t.equal(tokenizer:decode(trained_tokens(episode.turns[1])), a .. b .. c)
  check_ratios_start_at_one(episode.turns)
end)

for _, chat in ipairs { false, true } do
  t.test("free text keeps the very tokens that were sampled", function()
    local proxy, calls = watched()
    local episode =
      q.env.player(proxy, { history = true, chat = chat, max_tokens = 12 }):play({ countdown(3) })[1]
    local written = {}
    for _, call in ipairs(calls) do
      for _, id in ipairs(call[1]) do
        written[#written + 1] = id
      end
    end
    assert(not pcall(t.equal, tokenizer:encode(tokenizer:decode(written)), written), "these survive encoding")
    t.equal(trained_tokens(episode.turns[1]), written)
    check_ratios_start_at_one(episode.turns)
  end)
end

t.test("a chat's history is the template's, whether or not the model ends its turn", function()
  local function user(content) return { role = "user", content = content } end
  local answered = tokenizer:chat { user "<2>", { role = "assistant", content = "a" } }.tokens
  local whole = { user "<2>", { role = "assistant", content = "a" }, user "<1>" }
  for _, reply in ipairs { tokenizer:encode "a", { tokenizer:encode("a")[1], answered[#answered] } } do
    local last_prompt
    local function sample(_, prompts)
      last_prompt = prompts[1]
      local tokens = { unpack(last_prompt) }
      for _, id in ipairs(reply) do
        tokens[#tokens + 1] = id
      end
      return { { { tokens = tokens, text = "a" } } }
    end
    q.env.player({ model = model, sample = sample }, { history = true, chat = true }):play { countdown(2) }
    t.equal(last_prompt, tokenizer:chat(whole, { add_generation_prompt = true }).tokens)
  end
end)

t.test("a plan is one call, and what follows the end isn't trained on", function()
  local proxy, calls = watched()
  local player = q.env.player(proxy, { buttons = { "a", "b" }, plan = 5 })
  local short, long = unpack(player:play { countdown(3), countdown(9) })
  t.equal({ #calls, #short.frames, #long.frames, short.finish, long.finish }, { 1, 3, 5, "stop", "length" })
  t.equal(trained_tokens(short.turns[1]), { unpack(calls[1][1], 1, 3) })
  t.equal(
    short.frames[3],
    { text = "<1>", action = tokenizer:decode { calls[1][1][3] }, reward = short.frames[3].action:byte() }
  )
  t.equal(tokenizer:decode(trained_tokens(player:turn("<3>", { "b", "a" }))), "ba")
  check_ratios_start_at_one { short.turns[1], long.turns[1] }
end)

t.test("groups are played on clones, also from a coroutine that the sampler suspends", function()
  local player, starts =
    q.env.player(watched(coroutine.yield), { buttons = { "a" } }), { countdown(1), countdown(2) }
  local resume = coroutine.wrap(function() return player:play_groups(starts, 3) end)
  local groups
  repeat
    groups = resume()
  until groups
  t.equal(
    { #groups, #groups[2], #groups[1][3].frames, #groups[2][1].frames, starts[2].left },
    { 2, 3, 1, 2, 2 }
  )
end)

t.test("where there is no clone, a group starts from equal seeds", function()
  local player, closed = q.env.player(policy, { buttons = { "a" } }), 0
  local function make(seed)
    local environment = countdown(seed)
    environment.clone, environment.concurrent = false, true
    function environment.close() closed = closed + 1 end
    return environment
  end
  local groups = player:play_groups(make, 3, { seeds = { 1, 4 } })
  t.equal({ #groups, #groups[2], #groups[1][3].frames, #groups[2][1].frames, closed }, { 2, 3, 1, 4, 6 })
  local made = 0
  local function unseeded()
    made = made + 1
    return make(made)
  end
  t.raises("seed 7 start differently", player.play_groups, player, unseeded, 3, { seeds = { 7 } })
  t.equal(closed, 6 + made)
  t.raises("the option 'seeds'", player.play_groups, player, make, 3)
end)

t.test("the engine and policy:sample give the same episodes", function()
  local function play(sampler)
    local player = q.env.player(sampler, { history = true, chat = true, max_tokens = 4 })
    return player:play { countdown(2), countdown(3) }
  end
  local other = model:lora { rank = 2 }
  local proxy = { model = model, sample = function(_, ...) return other:sample(...) end }
  t.equal(play(model:lora { rank = 2 }), play(proxy))
end)

t.test("environments that share a world all step before any is observed again", function()
  local moves = 0
  local function side()
    local function step()
      moves = moves + 1
      return 0, moves > 2
    end
    return { observe = function() return tostring(moves) end, step = step }
  end
  for _, episode in ipairs(q.env.player(policy, { buttons = { "a" } }):play { side(), side() }) do
    t.equal({ episode.frames[1].text, episode.frames[2].text }, { "0", "2" })
  end
end)

t.test("mistakes are named", function()
  local player = q.env.player(policy, { buttons = { "a" }, max_turns = 4 })
  t.equal(player:play({ countdown(-1) })[1].finish, "length")
  local function broken(method, body)
    local environment = countdown(2)
    environment[method] = body
    return { environment }
  end
  t.raises("observe returned nil", player.play, player, broken("observe", function() end))
  t.raises("step 1 returned the reward nil", player.play, player, broken("step", function() end))
  t.raises("step 1 returned the reward nan", player.play, player, broken("step", function() return 0 / 0 end))
  t.raises("returned itself", player.play_groups, player, broken("clone", function(self) return self end), 2)
  t.raises("environment 1 has no method 'clone'", player.play_groups, player, broken("clone", false), 2)
  t.raises("did you mean 'history'", q.env.player, policy, { histroy = true })
  t.raises("a plan needs 'buttons'", q.env.player, policy, { plan = 3 })
  t.raises("'up' must be one token", q.env.player, policy, { buttons = { "up" } })
end)

t.test("the best episode is saved, and a resumed run forgets what its checkpoint doesn't hold", function()
  local out = t.folder()
  local function train(rewards, killed_in)
    local run = q.run(model:lora { rank = 2 }, { out = out, save_every = 2 })
    for step in run:steps(#rewards) do
      if step == killed_in then return run.close and run:close() end
      local environment = { gif = function() return "film " .. rewards[step] end }
      local frames = { { text = "x", action = "a", reward = rewards[step] } }
      run:log(q.rl.reward_stats { { { reward = 0, frames = frames, environment = environment } } })
    end
  end
  local function best()
    local record = json.read(out .. "/best_episode.json")
    return { record.step, record.reward, record.frames[1].action, files.read(out .. "/best_episode.gif") }
  end
  train({ 5, 3, 9, 0 }, 4)
  t.equal(best(), { 3, 9, "a", "film 9" })
  train { 5, 3, 4, 5 }
  t.equal(best(), { 1, 5, "a", "film 5" })
  train { 5, 3, 4, 5, 6 }
  t.equal(best(), { 5, 6, "a", "film 6" })
end)

t.finish()
