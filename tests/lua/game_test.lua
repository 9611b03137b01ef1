local game = require "qhost.game"
local random = require "qhost.random"
local t = require "tests.lua.testing"

-- A game at the first place, on any level, from which `view` is seen.
local function facing(view)
  for level = 1, 1000 do
    local played = game.new(level)
    while played:observe():find("^%.") and not played:observe():find(view) and played.outcome == "playing" do
      played:step("W")
    end
    if played:observe():find(view) and played.outcome == "playing" then return played end
  end
  error("no level shows " .. view)
end

t.test("what each button does at each obstacle", function()
  for view, want in pairs {
    ["^%.%.%.%.[_|]"] = { W = "playing 1", R = "playing 2", J = "playing 2", L = "playing 3" },
    ["^_%."] = { W = "pit 1", R = "pit 1", J = "playing 2", L = "playing 3" },
    ["^__"] = { W = "pit 1", R = "pit 1", J = "pit 2", L = "playing 3" },
    ["^|"] = { W = "playing 0", R = "playing 0", J = "playing 2", L = "playing 0" },
    ["^>"] = { W = "playing 1", R = "enemy 2", J = "enemy 2", L = "playing 3" },
    ["^%.<"] = { W = "enemy 1", R = "enemy 1", J = "playing 2", L = "playing 3" },
  } do
    local start, got = facing(view), {}
    for _, button in ipairs(game.buttons) do
      local played = start:clone()
      played:step(button)
      got[button] = played.outcome .. " " .. played.x - start.x
    end
    t.equal(got, want)
  end
  local head_on = facing("^>")
  head_on:step("W")
  head_on:step("W")
  t.equal(head_on.outcome, "enemy")
end)

t.test("every level can be won from the observations, for distance less time plus the bonus", function()
  local answers =
    { ["__"] = "L", [">."] = "L", [".<"] = "L", ["_."] = "J", ["|."] = "J", ["_F"] = "J", ["|F"] = "J" }
  for level = 1, 2000 do
    local played, total = game.new(level), 0
    while played.outcome == "playing" do
      total = total + played:step(answers[played:observe():sub(1, 2)] or "W")
    end
    t.equal(played.outcome, "flag")
    t.near(total, 32 - 0.1 * played.time + 20, 1e-9)
  end
end)

t.test("no single button wins often", function()
  for _, button in ipairs(game.buttons) do
    local flags = 0
    for level = 1, 500 do
      local played = game.new(level)
      repeat
        local _, done = played:step(button)
      until done
      flags = flags + (played.outcome == "flag" and 1 or 0)
    end
    assert(flags < 50, button .. " wins " .. flags)
  end
end)

t.test("the timer ends a game, and reset starts it again", function()
  local played = facing("^|")
  repeat
    local _, done = played:step("W")
  until done
  t.equal({ played.outcome, played.time }, { "timer", 40 })
  t.raises("the game is over", played.step, played, "W")
  played:reset()
  t.equal({ played.outcome, played.time, played.x }, { "playing", 0, 0 })
  t.raises("'X' is not one of the buttons", played.step, played, "X")
end)

t.test("the demonstrator is seeded, and walks into most pits", function()
  local turns, pits, falls = game.demonstrations(random.new(1), 5000), 0, 0
  t.equal(turns, game.demonstrations(random.new(1), 5000))
  for _, turn in ipairs(turns) do
    if turn.prompt:find("^_") then
      pits, falls = pits + 1, falls + (turn.completion:find("[WR]") and 1 or 0)
    end
  end
  t.near(falls / pits, 0.55, 0.1)
end)

t.finish()
