-- A side-scroller on seeded levels: get past the pits, pipes and enemies to the flag before time runs out.
local random = require "qhost.random"
local tables = require "qhost.tables"

local game = {}

local GROUND, PIT, PIPE, FLAG = ".", "_", "|", "F"
local ENEMY_GOING_LEFT, ENEMY_GOING_RIGHT = "<", ">"
local LENGTH, VIEW, TIMER = 32, 6, 40
local TIME_PENALTY, FLAG_BONUS = 0.1, 20

---What each button does. A leap is long but low: it clears everything except a pipe.
---@type table<string, { tiles: integer, ticks: integer, airborne?: boolean, clears_pipes?: boolean }>
local MOVES = {
  W = { tiles = 1, ticks = 1 },
  R = { tiles = 2, ticks = 1 },
  J = { tiles = 2, ticks = 2, airborne = true, clears_pipes = true },
  L = { tiles = 3, ticks = 2, airborne = true },
}

---Walk, run, jump and leap.
game.buttons = { "W", "R", "J", "L" }

---An enemy paces between two tiles. They hold 0 and 1: it is on the one that equals `turn % 2`.
---@alias qhost.Tile string|integer
---@type qhost.Tile[][]
local OBSTACLES = { { PIT }, { PIT, PIT }, { PIPE }, { 0, 1 }, { 1, 0 } }

---@class qhost.Game
---@field x integer tiles from the start
---@field time integer ticks used
---@field outcome "playing"|"flag"|"pit"|"enemy"|"timer"
---@field package turn integer
---@field package tiles qhost.Tile[] never changed, so clones share it
local Game = {}
Game.__index = Game

---Obstacles with two to four tiles of ground between them, which leaves a way through from anywhere.
---@param level integer|string
---@return qhost.Tile[]
local function make_tiles(level)
  local rng, tiles = random.new("level", level), {}
  for x = 1, LENGTH do
    tiles[x] = GROUND
  end
  local last = rng:integer(1, 4)
  while last + 2 < LENGTH do
    for _, tile in ipairs(rng:choice(OBSTACLES)) do
      last = last + 1
      tiles[last] = tile
    end
    last = last + rng:integer(2, 4)
  end
  tiles[LENGTH] = FLAG
  return tiles
end

---@param level integer|string the level's seed
---@return qhost.Game
function game.new(level)
  local self = setmetatable({ tiles = make_tiles(level) }, Game)
  self:reset()
  return self
end

function Game:reset()
  self.x, self.time, self.turn, self.outcome = 0, 0, 0, "playing"
end

---@return qhost.Game
function Game:clone() return setmetatable(tables.merge(self), Game) end

---What is seen at `x` on this turn.
---@param self qhost.Game
---@param x integer
---@return string
local function sight(self, x)
  local tile = self.tiles[x] or GROUND
  if type(tile) == "string" then return tile end
  if tile ~= self.turn % 2 then return GROUND end
  return type(self.tiles[x + 1]) == "number" and ENEMY_GOING_RIGHT or ENEMY_GOING_LEFT
end

---The tiles ahead, nearest first, such as "..|..<".
---@return string
function Game:observe()
  local seen = {}
  for i = 1, VIEW do
    seen[i] = sight(self, self.x + i)
  end
  return table.concat(seen)
end

---Moves the enemies, then the player, who stops before a pipe. Returns what ended the game, if anything did.
---@param self qhost.Game
---@param button string
---@return "flag"|"pit"|"enemy"|nil
local function move(self, button)
  local how, head_on = MOVES[button], sight(self, self.x + 1) == ENEMY_GOING_LEFT
  self.turn, self.time = self.turn + 1, self.time + how.ticks
  if head_on and not how.airborne then return "enemy" end
  for i = 1, how.tiles do
    local tile, in_air = self.tiles[self.x + 1], how.airborne and i < how.tiles
    if tile == PIPE and not (in_air and how.clears_pipes) then break end
    self.x = self.x + 1
    if tile == FLAG then return "flag" end
    if tile == PIT and not in_air then return "pit" end
    if tile == self.turn % 2 and not in_air then return "enemy" end
  end
  return nil
end

---Presses a button. The reward is the distance gained, less a penalty for time, plus a bonus at the flag.
---@param button string
---@return number reward, boolean done
function Game:step(button)
  if not MOVES[button] then
    error(("step: '%s' is not one of the buttons %s"):format(button, table.concat(game.buttons, ", ")), 2)
  end
  if self.outcome ~= "playing" then error("step: the game is over; reset it first", 2) end
  local x, time = self.x, self.time
  self.outcome = move(self, button) or (self.time >= TIMER and "timer" or "playing")
  local bonus = self.outcome == "flag" and FLAG_BONUS or 0
  return self.x - x - TIME_PENALTY * (self.time - time) + bonus, self.outcome ~= "playing"
end

---A button that is always safe, going by what is seen.
---@param observation string
---@return string
local function careful_button(observation)
  if observation:find("^__") or observation:find("^>") or observation:find("^%.<") then return "L" end
  if observation:find("^%.[.F][^<]") then return "R" end
  return observation:find("^[.F]") and "W" or "J"
end

---The turns of a poor player, who now and then presses anything and walks into most obstacles.
---@param rng qhost.Random
---@param count integer
---@return { prompt: string, completion: string }[]
function game.demonstrations(rng, count)
  local turns = {}
  while #turns < count do
    local played = game.new("demonstration " .. rng:integer(1, 2 ^ 31))
    while played.outcome == "playing" and #turns < count do
      local observation, luck = played:observe(), rng:uniform()
      local button = careful_button(observation)
      if luck < 0.65 and MOVES[button].airborne then button = "W" end
      if luck < 0.2 then button = rng:choice(game.buttons) end
      turns[#turns + 1] = { prompt = observation, completion = button }
      played:step(button)
    end
  end
  return turns
end

return game
