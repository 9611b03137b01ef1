---@meta qhost.native.files
local files = {}

---Whether there is a file or a folder at `path`.
---@param path string
---@return boolean
function files.exists(path) end

---@param path string
---@return boolean
function files.is_folder(path) end

---Makes the folder and its missing parents.
---@param path string
function files.make_folder(path) end

---@param path string
---@param limit? integer bytes, for a file that may be a stranger's; a pipe without a writer is then empty
---@return string
function files.read(path, limit) end

---The file appears whole or not at all.
---@param path string
---@param bytes string
function files.write(path, bytes) end

---The names in a folder, sorted.
---@param folder string
---@return string[]
function files.list(folder) end

---@param from string
---@param to string
function files.rename(from, to) end

---Removes a file, a link or a whole folder, never what a link points to. A missing path is no error.
---@param path string
function files.remove(path) end

---Brings a file's bytes, or a folder's names, to the disk.
---@param path string
function files.sync(path) end

---@param path string
---@return number? bytes nil if there is no such file
function files.size(path) end

---@param path string which must exist
---@return number bytes that this user may still write to its disk; math.huge if that has no size
function files.free_space(path) end

---Makes a symbolic link at `path`.
---@param target string
---@param path string
function files.link(target, path) end

---Keeps only the first `size` bytes of a file.
---@param path string
---@param size integer
function files.truncate(path, size) end

---The hash, in hexadecimal, of `prefix` followed by the file's bytes.
---@param path string
---@param algorithm "sha1"|"sha256"
---@param prefix? string
---@return string
function files.digest(path, algorithm, prefix) end

---Identifies the weights in a Hugging Face folder by their content. It reads about 64 MiB at most.
---@param folder string
---@return string
function files.fingerprint_model(folder) end

---@class qhost.FileLock
local FileLock = {}

function FileLock:close() end

---Locks the file, which it makes if need be, until the lock is closed or the process ends.
---@param path string
---@return qhost.FileLock? lock nil while another holds it
function files.try_lock(path) end

return files
