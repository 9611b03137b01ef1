---@meta qhost.native.model
local model = {}

---A matrix of the checkpoint, or one for each expert. Its number is its place in `modules()`.
---@class qhost.Module
---@field parent string empty, or ending in a dot
---@field leaf string
---@field role "embedding"|"head"|"router"|"indexer"|"attention"|"mlp"|"shared_expert"|"expert"
---@field matrices integer
---@field fused_index integer its place, from 0, among the neighbours that servers fuse, as q, k and v
---@field is_output boolean the last of its block, as o_proj and down_proj are

---@class qhost.ModelFacts
---@field device "cpu"|"cuda"
---@field exact boolean
---@field has_mtp boolean
---@field vocabulary integer
---@field max_positions integer
---@field base_bytes number
---@field tp integer
---@field ep integer
---@field etp integer
---@field workspace_bytes number
---@field taken_bytes number by the device's own count
---@field cache_bytes_per_token number
---@field state_bytes number of one sequence's recurrent state, or of its pages of a sliding window
---@field window integer that window, or 0
---@field collectives integer so far, of these two kinds:
---@field replica_bytes number that this rank has sent within its replica,
---@field expert_bytes number and to the other replicas that share its experts
---@field held_bytes number
---@field peak_bytes number

---@class qhost.Placement
---@field device? "cpu"|"cuda"|"dry-run"
---@field memory_limit integer bytes; 0 for none
---@field input_scale? "auto"|"checkpoint"|"dynamic" nil leaves activations unquantized
---@field mtp? boolean loads the MTP layer, if the family describes one and the checkpoint has it
---@field exact? boolean the CPU always is; nil leaves it to qhost
---@field tp integer 0 leaves the layout to qhost
---@field ep integer
---@field etp integer
---@field kv integer the ranks of a replica that divide the cache's tokens; 0 chooses for each load
---@field stand_in_ranks integer holds one share of a job of this size, alone; 0 for the real job
---@field only_allocate? boolean checks that the weights would fit, and leaves the model without any

---@class qhost.ModelHandle
local Handle = {}

---@return qhost.Module[]
function Handle:modules() end

---Whether the folder's weights have a tensor called `head` that differs from the embedding.
---@param folder string
---@param head string
---@return boolean
function Handle:has_own_head(folder, head) end

---@return qhost.ModelFacts
function Handle:describe() end

---@param source string|integer a folder, or a seed to draw the weights from
---@param quantized integer[] module numbers
---@param placement qhost.Placement
function Handle:load(source, quantized, placement) end

---Writes the tensors of a checkpoint.
---@param source string|integer a folder, or a seed to draw the weights from
---@param quantized integer[] module numbers
---@param folder string
---@param shard_bytes integer
function Handle:export(source, quantized, folder, shard_bytes) end

---Writes the tensors of a checkpoint with the adapter added to them, and with nothing quantized.
---@param source string a folder
---@param adapter string a PEFT folder's safetensors file
---@param dtype "bf16"|"f32"
---@param folder string
---@param shard_bytes integer
function Handle:merge(source, adapter, dtype, folder, shard_bytes) end

function Handle:close() end

---A model without weights.
---@param description string a qhost.Description, as JSON
---@return qhost.ModelHandle
function model.declare(description) end

return model
