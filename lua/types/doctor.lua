---@meta qhost.native.doctor
local doctor = {}

---CUDA's versions are 1000 * major + 10 * minor, or 0 for none.
---@class qhost.Survey
---@field gpus { name: string, capability: integer, bytes: number }[] a capability of 9.0 is 90
---@field driver integer the newest CUDA that it supports
---@field toolkit integer
---@field targets string what the CUDA code was compiled for
---@field curl string
---@field cjson string
---@field nccl? string
---@field mpi? string

---@return qhost.Survey
function doctor.survey() end

---@class qhost.DeviceFacts
---@field device "cpu"|"cuda"
---@field description string
---@field kernels? "hopper"|"portable"
---@field cublas? integer 10000 * major + 100 * minor + patch
---@field w4a4 "emulated"|"native"|"simulated"
---@field w4a4_fault? string why it isn't the form that was tried

---@class qhost.DeviceHandle
local Handle = {}

---@param name? "cpu"|"cuda"
---@return qhost.DeviceHandle
function doctor.open(name) end

---@return qhost.DeviceFacts
function Handle:describe() end

---Holds each GPU against the CPU, in the cases whose names contain `filter`.
---@param filter string
---@return integer cases
---@return string? failure
function Handle:check_operations(filter) end

---@return string? failure
function Handle:check_collectives() end

---@param kind "all-reduce"|"all-gather"|"reduce-scatter"|"all-to-all"
---@param bytes integer of the whole tensor, in bf16
---@return number seconds for one among all ranks
function Handle:time_collective(kind, bytes) end

function Handle:close() end

return doctor
