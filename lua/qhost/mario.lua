-- q.env.mario: Super Mario Bros. as its RAM shows it, with the built-in game's observations, buttons and reward.
-- Distances are in pixels, 16 to a tile.
local fail = require "qhost.fail"
local open_nes = require "qhost.nes"
local options = require "qhost.options"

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

---@param nes qhost.Nes
---@return integer
local function x_of(nes) return 256 * nes:peek(0x6d) + nes:peek(0x86) end

---@param nes qhost.Nes
---@return integer
local function timer_of(nes) return 100 * nes:peek(0x7f8) + 10 * nes:peek(0x7f9) + nes:peek(0x7fa) end

---@param nes qhost.Nes
---@param column integer
---@param row integer
---@return integer
local function tile_at(nes, column, row)
  if row < 0 or row > 12 then return 0 end
  return nes:peek(0x500 + 208 * (math.floor(column / 16) % 2) + 16 * row + column % 16)
end

---@param nes qhost.Nes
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

---@param nes qhost.Nes
---@param column integer
---@param floor integer the row that Mario stands on
---@return string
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
---@param nes qhost.Nes
---@return string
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

---The state between two turns. It never changes, so episodes that press the same buttons share the emulation.
---@class qhost.MarioState
---@field nes qhost.Nes
---@field reward number of the move that led here
---@field patience integer the turns without progress that are left
---@field outcome "playing"|"flag"|"pit"|"enemy"|"timer"|"stuck"
---@field after table<string, qhost.MarioState> by button

---@param from qhost.MarioState
---@param button string
---@param patience integer what progress restores
---@return qhost.MarioState
local function advance(from, button, patience)
  local move = MOVES[button] or fail("'%s' is not a button: use W, R, J or L", button)
  local nes, gain = from.nes:clone(), 0
  for frame = 1, LONGEST_MOVE do
    local x = x_of(nes)
    nes:press(frame <= move.frames and move.hold or move.falling)
    if math.abs(x_of(nes) - x) <= 5 then gain = gain + x_of(nes) - x end -- more is a change of scene
    if outcome_of(nes) ~= "playing" or (frame > move.frames and nes:peek(0x1d) == 0) then break end
  end
  local ticks = math.max(0, timer_of(from.nes) - timer_of(nes))
  local bonus = outcome_of(nes) == "flag" and FLAG_BONUS or 0
  local left = gain > 0 and patience or from.patience - 1
  return {
    nes = nes,
    reward = gain / 16 - TIME_PENALTY * ticks + bonus,
    patience = left,
    outcome = outcome_of(nes) == "playing" and left <= 0 and "stuck" or outcome_of(nes),
    after = {},
  }
end

---@class qhost.Mario: qhost.Environment
---@field package start qhost.MarioState
---@field package now qhost.MarioState
---@field package patience integer
local Mario = {}
Mario.__index = Mario

---@param nes qhost.Nes
---@param patience integer
---@return qhost.Mario
local function new_game(nes, patience)
  local start = { nes = nes:clone(), reward = 0, patience = patience, outcome = "playing", after = {} }
  start.nes:record()
  return setmetatable({ start = start, now = start, patience = patience }, Mario)
end

function Mario:reset() self.now = self.start end

---@return qhost.Mario
function Mario:clone()
  return setmetatable({ start = self.start, now = self.now, patience = self.patience }, Mario)
end

---The columns ahead, as in the built-in game.
---@return string
function Mario:observe() return view_of(self.now.nes) end

---@param button string
---@return number reward
---@return boolean is_over
function Mario:step(button)
  self.now.after[button] = self.now.after[button] or advance(self.now, button, self.patience)
  self.now = self.now.after[button]
  return self.now.reward, self.now.outcome ~= "playing"
end

---@return "playing"|"flag"|"pit"|"enemy"|"timer"|"stuck"
function Mario:outcome() return self.now.outcome end

---A new game that starts after these buttons, less those that would have ended this one.
---@param buttons string[]
---@return qhost.Mario
function Mario:after(buttons)
  local now = self.now
  for _, button in ipairs(buttons) do
    local after = advance(now, button, self.patience)
    if after.outcome == "playing" then now = after end
  end
  return new_game(now.nes, self.patience)
end

---An animation of the game so far.
---@return string
function Mario:gif() return self.now.nes:gif() end

---Super Mario Bros. at the start of level 1-1. A game ends after `patience` turns without progress, by default 5.
---@param opts { rom: string, core?: string, patience?: integer }
---@return qhost.Mario
return function(opts)
  local o = options.check("q.env.mario", opts, {
    rom = { type = "string", required = true },
    core = { type = "string" },
    patience = { type = "number", default = 5 },
  })
  local nes = open_nes { rom = o.rom, core = o.core }
  for _ = 1, 600 do -- presses Start until the level's timer counts down
    local timer = timer_of(nes)
    nes:press "start"
    nes:press ""
    if timer_of(nes) == timer - 1 and timer <= 999 then return new_game(nes, o.patience) end
  end
  error(o.rom .. " doesn't act as Super Mario Bros.: no timer counts down within 20 seconds of Start", 0)
end
