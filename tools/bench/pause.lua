-- How long training waits for a checkpoint of one rank's share of GLM-5.2's state: 45 GB of masters and moments.
-- Two layers of its experts at a high rank have as many bytes. It needs a GPU, and writes no tensors.
local clock = require("qhost.native.system").clock
local files = require "qhost.files"
local open_save = require("qhost.model.policy").open_save
local q = require "qhost"

local cfg = q.config { model = "builtin:glm-5.2-5layer", rank = 296 }
local policy = q.load(cfg.model):lora { rank = cfg.rank, targets = "experts" }
local with_masters = policy.model:memory().held_gib
policy:step { lr = 0 }
local gb = (policy.model:memory().held_gib - with_masters) * 2 ^ 30 / 1e9 -- a gradient and two moments

local folder = os.tmpname() .. ".state"
for _ = 1, 2 do
  local began = clock()
  local save = assert(open_save(policy, folder, true))
  local copied, resident = clock(), files.read("/proc/self/status"):match "VmRSS:%s*(%d+)" * 1024 / 1e9
  save:close()
  local message = "%.1f GB: %.2f s to copy (%.1f GB resident), and %.2f s to free it later"
  print(message:format(gb, copied - began, resident, clock() - copied))
end
files.remove(folder)
