---@meta qhost.native.libretro
local libretro = {}

---@class qhost.Emulator
local Emulator = {}

---Runs one frame.
---@param buttons integer bit i holds down libretro's joypad button i
function Emulator:run(buttons) end

---@return string
function Emulator:ram() end

---@return string
function Emulator:save_state() end

---@param state string
function Emulator:load_state(state) end

---Runs a frame for each entry of `buttons`, and returns what they showed as a GIF.
---@param buttons integer[]
---@return string
function Emulator:film(buttons) end

function Emulator:close() end

---Only one may be open at a time.
---@param core string the path of a shared library
---@param rom string a path
---@return qhost.Emulator
function libretro.open(core, rom) end

return libretro
