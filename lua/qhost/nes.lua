-- q.env.nes: a NES that can be cloned. The clones take turns in the process's one emulator, through savestates.
local bit = require "bit"
local fail = require "qhost.fail"
local files = require "qhost.files"
local libretro = require "qhost.native.libretro"
local options = require "qhost.options"

local BUTTON_BITS = { B = 0, select = 2, start = 3, up = 4, down = 5, left = 6, right = 7, A = 8 }
local CORE_FOLDERS = { "/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64", "/usr/lib" }

---The buttons of each frame, latest first, with repeats counted. Clones share their past.
---@class qhost.NesInput
---@field buttons integer
---@field frames integer
---@field earlier qhost.NesInput?

---@class qhost.NesSlot
---@field emulator qhost.Emulator
---@field user qhost.Nes? whose state the emulator holds

---@class qhost.Nes
---@field package slot qhost.NesSlot
---@field package ram string
---@field package state string? nil if only the emulator has it
---@field package recording_start string
---@field package inputs qhost.NesInput?
local Nes = {}
Nes.__index = Nes

---@type qhost.Emulator?
local open_emulator

---@return string
local function find_core()
  for _, folder in ipairs(CORE_FOLDERS) do
    local path = folder .. "/libretro/nestopia_libretro.so"
    if files.exists(path) then return path end
  end
  fail "there is no NES core: install Debian's libretro-nestopia, or give a libretro core's path as core="
end

---A core only says that it can't run a file, so this says why.
---@param path string
local function check_rom(path)
  local bytes = files.read(path)
  if bytes:find "^PK" or bytes:find "^7z" or bytes:find "^\31\139" then
    error(path .. " is an archive: unpack it, and give the .nes file", 0)
  end
  if #bytes < 16 or not bytes:find "^NES\26" then
    error(path .. " is not a NES ROM: it has no iNES header", 0)
  end
  local program_banks, picture_banks, flags = bytes:byte(5, 7)
  local size = 16 + (bit.band(flags, 4) ~= 0 and 512 or 0) + 16384 * program_banks + 8192 * picture_banks
  if program_banks == 0 then error(path .. " is not a NES ROM: its header gives it no program", 0) end
  if #bytes < size then fail("%s is cut short: it has %d of %d bytes", path, #bytes, size) end
end

---@param nes qhost.Nes
---@return string
local function state_of(nes)
  nes.state = nes.state or nes.slot.emulator:save_state()
  return nes.state
end

---@param slot qhost.NesSlot
---@param state string
---@param user qhost.Nes?
local function hand_over(slot, state, user)
  if slot.user then state_of(slot.user) end
  slot.emulator:load_state(state)
  slot.user = user
end

---@param names string
---@return integer
local function parse_buttons(names)
  local buttons = 0
  for name in names:gmatch "%S+" do
    local index = BUTTON_BITS[name]
      or fail("press: the NES has no button '%s'%s", name, options.suggest(name, BUTTON_BITS))
    buttons = bit.bor(buttons, bit.lshift(1, index))
  end
  return buttons
end

---Runs one frame with these buttons down.
---@param names string such as "right A", or "" for none
function Nes:press(names)
  options.check_self(self, Nes, "nes", "press")
  if type(names) ~= "string" then fail 'press: expected the names of buttons, such as "right A"' end
  local buttons, slot, last = parse_buttons(names), self.slot, self.inputs
  if slot.user ~= self then hand_over(slot, state_of(self), self) end
  slot.emulator:run(buttons)
  self.state, self.ram = nil, slot.emulator:ram()
  if last and last.buttons == buttons then
    self.inputs = { buttons = buttons, frames = last.frames + 1, earlier = last.earlier }
  else
    self.inputs = { buttons = buttons, frames = 1, earlier = last }
  end
end

---A byte of RAM.
---@param address integer
---@return integer
function Nes:peek(address)
  if type(address) ~= "number" or address % 1 ~= 0 or address < 0 or address >= #self.ram then
    error(("peek: %s is not an address in the %d bytes of RAM"):format(tostring(address), #self.ram), 2)
  end
  return self.ram:byte(address + 1)
end

---An independent copy.
---@return qhost.Nes
function Nes:clone()
  return setmetatable({
    slot = self.slot,
    ram = self.ram,
    state = state_of(self),
    recording_start = self.recording_start,
    inputs = self.inputs,
  }, Nes)
end

---Makes this moment the start of what `gif` shows.
function Nes:record()
  self.recording_start, self.inputs = state_of(self), nil
end

---Plays the recording again, and returns it as an animation.
---@return string
function Nes:gif()
  local backwards, frames, input = {}, {}, self.inputs or { buttons = 0, frames = 1 }
  while input do
    for _ = 1, input.frames do
      backwards[#backwards + 1] = input.buttons
    end
    input = input.earlier
  end
  for i = 1, #backwards do
    frames[i] = backwards[#backwards + 1 - i]
  end
  hand_over(self.slot, self.recording_start, nil)
  return self.slot.emulator:film(frames)
end

---Switches a NES on. One that was opened earlier stops working, with its clones.
---@param opts { rom: string, core?: string }
---@return qhost.Nes
return function(opts)
  local o = options.check(
    "q.env.nes",
    opts,
    { rom = { type = "string", required = true }, core = { type = "string" } }
  )
  check_rom(o.rom)
  local core = o.core or find_core()
  if open_emulator then open_emulator:close() end
  open_emulator = libretro.open(core, o.rom)
  local self = setmetatable({ slot = { emulator = open_emulator }, ram = open_emulator:ram() }, Nes)
  self.slot.user = self
  self:record()
  return self
end
