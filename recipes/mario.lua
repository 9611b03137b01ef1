-- Super Mario Bros., from your own ROM, with the built-in game's observations, buttons and reward. A warm
-- start on that game's demonstrations, then GRPO as in grpo_dapo.lua.
--
--   qhost recipes/mario.lua rom=smb.nes
local q = require "qhost"

local cfg = q.config {
  rom = "",
  core = "", -- a libretro core; by default Debian's libretro-nestopia
  model = "builtin:glm-mini",
  quantize = false, -- "nvfp4" quantizes a bf16 model as it loads
  out = "runs/mario",
  seed = 1,
  steps = 30,
  save_every = 10,
  rank = 64,
  targets = "mlp",
  warm_steps = 150,
  warm_batch_size = 128,
  warm_lr = 1e-3,
  groups = 4, -- starts a step
  group_size = 8, -- episodes a start
  max_rounds = 3, -- of dynamic sampling
  random_start = 20, -- a group starts after up to this many random moves; 0 for the level's start
  max_turns = 200,
  patience = 5, -- an episode ends after this many turns without progress
  evaluation_episodes = 32,
  clip_low = 0.2,
  clip_high = 0.28,
  lr = 6e-4,
  lr_scale = "1", -- a schedule that multiplies lr
  entropy_bonus = false, -- a number or a schedule, such as linear:from=0.01,to=0,steps=20
}
q.schedule.check(cfg, "lr_scale", "entropy_bonus")
if cfg.rom == "" then error("give rom=FILE, your own copy of Super Mario Bros. as a .nes file", 0) end

-- The game, as its RAM shows it. Distances are in pixels, 16 to a tile.

local VIEW, TIME_PENALTY, FLAG_BONUS = 6, 0.1, 20
local FLAGPOLE = { [0x24] = true, [0x25] = true }
---Air, vines, hidden blocks and coins.
local PASSABLE = { [0] = true, [0x26] = true, [0x5f] = true, [0x60] = true, [0xc2] = true, [0xc3] = true }
local BOWSER, CASTLE_FLAG = 0x2d, 0x31

---Each button holds `hold` for some frames, then `falling` until Mario has landed. A jump needs A let go first.
local MOVES = {
  W = { hold = "right", frames = 10, falling = "right" },
  R = { hold = "right B", frames = 12, falling = "right B" },
  J = { hold = "right A", frames = 30, falling = "right" },
  L = { hold = "right B A", frames = 10, falling = "right B" },
}
local LONGEST_MOVE = 120 -- frames

local function x_of(nes) return 256 * nes:peek(0x6d) + nes:peek(0x86) end

local function timer_of(nes) return 100 * nes:peek(0x7f8) + 10 * nes:peek(0x7f9) + nes:peek(0x7fa) end

local function tile_at(nes, column, row)
  if row < 0 or row > 12 then return 0 end
  return nes:peek(0x500 + 208 * (math.floor(column / 16) % 2) + 16 * row + column % 16)
end

---@return "playing"|"flag"|"pit"|"enemy"|"timer"
local function outcome_of(nes)
  for slot = 0, 4 do
    local kind = nes:peek(0x16 + slot)
    if (kind == BOWSER or kind == CASTLE_FLAG) and nes:peek(0x1d) == 3 then return "flag" end
  end
  if nes:peek(0x770) == 2 then return "flag" end
  if timer_of(nes) == 0 then return "timer" end
  if nes:peek(0xb5) > 1 then return "pit" end
  return (nes:peek(0x0e) == 0x0b or nes:peek(0x0e) == 0x06) and "enemy" or "playing"
end

---@param floor integer the row that Mario stands on
local function terrain_at(nes, column, floor)
  local has_ground = false
  for row = 0, 12 do
    local tile = tile_at(nes, column, row)
    if FLAGPOLE[tile] then return "F" end
    has_ground = has_ground or (row >= floor and not PASSABLE[tile])
  end
  return not PASSABLE[tile_at(nes, column, floor - 1)] and "|" or has_ground and "." or "_"
end

---The columns ahead, nearest first, such as "..|..<".
local function view_of(nes)
  local seen, here, y = {}, math.floor((x_of(nes) + 8) / 16), nes:peek(0x3b8)
  for i = 1, VIEW do
    seen[i] = terrain_at(nes, here + i, math.floor(y / 16))
  end
  for slot = 0, 4 do
    local kind = nes:peek(0x16 + slot) -- from 0x24 on, most are platforms, flags and prizes
    local is_danger = nes:peek(0x0f + slot) ~= 0 and (kind < 0x24 or kind == BOWSER)
    local ahead = math.floor((256 * nes:peek(0x6e + slot) + nes:peek(0x87 + slot) + 8) / 16) - here
    if is_danger and seen[ahead] and nes:peek(0xcf + slot) > y - 32 then
      seen[ahead] = nes:peek(0x46 + slot) == 1 and ">" or "<"
    end
  end
  return table.concat(seen)
end

---A moment between turns. It never changes, so episodes that press the same buttons share the emulation.
local function moment(nes, reward, idle_turns)
  local outcome = outcome_of(nes) == "playing" and idle_turns >= cfg.patience and "stuck" or outcome_of(nes)
  return { nes = nes, reward = reward, idle_turns = idle_turns, outcome = outcome, after = {} }
end

local function advance(from, move)
  local nes, gain = from.nes:clone(), 0
  for frame = 1, LONGEST_MOVE do
    local x = x_of(nes)
    nes:press(frame <= move.frames and move.hold or move.falling)
    if math.abs(x_of(nes) - x) <= 5 then gain = gain + x_of(nes) - x end -- more is a change of scene
    if outcome_of(nes) ~= "playing" or (frame > move.frames and nes:peek(0x1d) == 0) then break end
  end
  local ticks = math.max(0, timer_of(from.nes) - timer_of(nes))
  local bonus = outcome_of(nes) == "flag" and FLAG_BONUS or 0
  return moment(nes, gain / 16 - TIME_PENALTY * ticks + bonus, gain > 0 and 0 or from.idle_turns + 1)
end

local Mario = {}
Mario.__index = Mario

local function new_game(nes)
  local start = moment(nes:clone(), 0, 0)
  start.nes:record()
  return setmetatable({ start = start, now = start }, Mario)
end

function Mario:reset() self.now = self.start end

function Mario:clone() return setmetatable({ start = self.start, now = self.now }, Mario) end

function Mario:observe() return view_of(self.now.nes) end

function Mario:step(button)
  self.now.after[button] = self.now.after[button] or advance(self.now, MOVES[button])
  self.now = self.now.after[button]
  return self.now.reward, self.now.outcome ~= "playing"
end

function Mario:gif() return self.now.nes:gif() end

---Presses Start until the level's timer counts down.
local function switch_on()
  local nes = q.env.nes { rom = cfg.rom, core = cfg.core ~= "" and cfg.core or nil }
  for _ = 1, 600 do
    local timer = timer_of(nes)
    nes:press "start"
    nes:press ""
    if timer_of(nes) == timer - 1 and timer <= 999 then return nes end
  end
  error(cfg.rom .. " doesn't act as Super Mario Bros.: no timer counts down within 20 seconds of Start", 0)
end

-- Training.

local level_start = switch_on()
local model = q.load(cfg.model, { quantize = cfg.quantize })
local policy = model:lora { rank = cfg.rank, targets = cfg.targets, seed = cfg.seed }
local player = q.env.player(policy, { buttons = q.game.buttons, max_turns = cfg.max_turns })
local run = q.run(policy, cfg)
local rng = run:keep("rng", q.random.new(cfg.seed))

local function warm_start()
  for _ = 1, cfg.warm_steps do
    local batch = {}
    for i, shown in ipairs(q.game.demonstrations(rng, cfg.warm_batch_size)) do
      batch[i] = player:turn(shown.prompt, shown.completion)
    end
    policy:backward(batch, function(t) return -t.logp:sum() / t.total_tokens end)
    policy:step { lr = cfg.warm_lr }
  end
end

---@return { reward_mean: number, flag_rate: number }
local function evaluate()
  local episodes = player:play_groups({ new_game(level_start) }, cfg.evaluation_episodes)[1]
  local reward, flags = 0, 0
  for _, episode in ipairs(episodes) do
    reward, flags = reward + episode.reward, flags + (episode.environment.now.outcome == "flag" and 1 or 0)
  end
  return { reward_mean = reward / #episodes, flag_rate = flags / #episodes }
end

---A game that starts after some random moves, less those that would have ended it.
local function random_game()
  local now = moment(level_start, 0, 0)
  for _ = 1, rng:integer(0, cfg.random_start) do
    local after = advance(now, MOVES[rng:choice(q.game.buttons)])
    if after.outcome == "playing" then now = after end
  end
  return new_game(now.nes)
end

---@param count integer
---@return qhost.Group[]
local function play_groups(count)
  local games = {}
  for i = 1, count do
    games[i] = random_game()
  end
  return player:play_groups(games, cfg.group_size)
end

run:once("warm start", warm_start)
local before = run:once("first evaluation", evaluate)
-- With rollout=URL rollout_async=true, each call also starts the next batch on the servers.
local next_groups = q.rl.prefetch(
  policy,
  function() return q.rl.dynamic_sampling(play_groups, { groups = cfg.groups, max_rounds = cfg.max_rounds }) end
)

for _ in run:steps(cfg.steps) do
  local groups, drawn = next_groups()
  local batch = {}
  for _, group in ipairs(groups) do
    q.rl.add_advantages(group, batch)
  end
  local stats = policy:backward(batch, function(t)
    local weight = q.rl.importance(t.logp - t.sample_logp) -- 1, unless the sample is stale; at most 2
    local ratio = weight * (t.logp - t.logp:detach()):exp()
    local clipped = ratio:clamp(1 - run:value "clip_low", 1 + run:value "clip_high")
    local gain = (ratio * t.advantage):min(clipped * t.advantage)
    return {
      policy = -gain:sum() / t.total_tokens,
      entropy = -run:value "entropy_bonus" * t.entropy:sum() / t.total_tokens,
    }
  end)
  run:log(q.rl.reward_stats(drawn), stats, policy:step { lr = run:value "lr" * run:value "lr_scale" })
end

run:finish { before = before, after = evaluate() }
