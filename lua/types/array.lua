---@meta qhost.native.array
local array = {}

---Flat 64-bit floats. `#a` is their count, and `a[i]` reads one.
---@class qhost.Array
---@field [integer] number

---@param count integer
---@return qhost.Array
function array.zeros(count) end

---Lets a later array take its memory. It must not be used again.
---@param a qhost.Array
function array.recycle(a) end

---@param list number[]
---@return qhost.Array
function array.from_list(list) end

---The values at a sequence's masked tokens. An entry that is no number becomes NaN.
---@param values number[]|number one for each token, or one for all
---@param mask? integer[]
---@param length integer of the sequence
---@return qhost.Array
function array.masked(values, mask, length) end

---@param parts qhost.Array[]
---@return qhost.Array
function array.concat(parts) end

---A list that lines up with a sequence's tokens: 0 for the first, which nothing predicts, and then values of `a`.
---@param a qhost.Array
---@param skipped integer the values that belong to earlier sequences
---@param tokens integer
---@return number[]
function array.by_token(a, skipped, tokens) end

---@param a qhost.Array
---@return string bytes of 32-bit floats
function array.floats(a) end

---@param a qhost.Array
---@return integer? index
function array.first_not_finite(a) end

---Cuts `tokens` into runs of these lengths, and adds each run's values to its entry of `runs`.
---@param runs qhost.Array
---@param tokens qhost.Array
---@param lengths qhost.Array
---@return qhost.Array runs
function array.add_sums(runs, tokens, lengths) end

---The reverse: adds each entry of `runs` to every token of its run.
---@param tokens qhost.Array
---@param runs qhost.Array
---@param lengths qhost.Array
---@return qhost.Array tokens
function array.add_repeated(tokens, runs, lengths) end

---The sum of a[i], or of a[i] * b[i] * c[i].
---@param a qhost.Array
---@param b? qhost.Array
---@param c? qhost.Array
---@return number
function array.sum(a, b, c) end

---The sum of |a[i] - b[i]| where a[i] isn't NaN, and how many those are.
---@param a qhost.Array
---@param b qhost.Array
---@return number sum, integer count
function array.distance(a, b) end

---@param operation string one of OPERATIONS in host/bind/array_module.c
---@param a qhost.Array|number
---@param b qhost.Array|number 0 for an operation that has one operand
---@return qhost.Array
function array.apply(operation, a, b) end

---The backward pass of `apply`: adds to the gradients that are given.
---@param operation string
---@param a qhost.Array|number
---@param b qhost.Array|number
---@param result qhost.Array
---@param d_result qhost.Array
---@param d_a? qhost.Array|false
---@param d_b? qhost.Array|false
function array.add_gradients(operation, a, b, result, d_result, d_a, d_b) end

return array
