-- A box that is only an operand, as in `\frac{\boxed{2}}{3}`, stands for the expression around it. One that is a
-- whole side of a relation, or an item of a sentence's list, picks the answer out and stands for itself.
local expressions = require "qhost.answers.expressions"
local notation = require "qhost.answers.notation"
local quantity = require "qhost.answers.quantity"
local units = require "qhost.answers.units"

local boxes = {}

local BOX = "907856341209" -- stands in for the box, as a number that any expression can hold
local END = "\4" -- put where no operand goes on

---Commands of relations and of layout.
local SEPARATORS = {}
for name in
  ([[le ge ne in equiv sim simeq cong to iff mapsto Longrightarrow longrightarrow Leftrightarrow pmod mod begin
  end tag label item hline hfill hspace vspace newline par qed square blacksquare Box checkmark]]):gmatch "%S+"
do
  SEPARATORS[name] = END
end

---The box's line in plain text, with a line beside it if a formula runs on there.
---@param before string
---@param after string
---@return string
local function line_of(before, after)
  local above, start = before:match "^(.*)\n([^\n]*)$"
  local rest, below = after:match "^([^\n]*)\n?([^\n]*)"
  local line = notation.plain((start or before):gsub(BOX, "1") .. BOX .. rest:gsub(BOX, "1"))
  above = notation.plain(above and (above:match "^.*\n(.*)" or above):gsub(BOX, "1") or "")
  below = notation.plain((below:gsub(BOX, "1")))
  if above:find "[{^]$" or above:find "%S [-+*/]$" or (above:find "}$" and line:find "^{") then
    line = above .. (above:find "[{}]$" and "" or " ") .. line
  end
  return (below:find "^[}^]" or below:find "^[+/] %d") and line .. below or line
end

---The part of a line that can be one operand with the box.
---@param line string plain
---@return string
local function clause_of(line)
  line = line
    :gsub("\\begin{%a+}{[lcr|]+}", END) -- an array's columns
    :gsub("\\begin{%a+%*?}", function(opening) return not opening:find "matrix" and END or "\\matrix{" end)
    :gsub("\\end{%amatrix}", "}")
    :gsub("\\(%a+)", SEPARATORS)
    :gsub("\226..", { ["≡"] = END, ["≅"] = END, ["∼"] = END, ["∎"] = END })
    :gsub('%-?[=<>"]', END)
  local before, after = line:match("^(.*)" .. BOX .. "(.*)$")
  if not before then return BOX end
  before, after = before:match("^.*" .. END .. " ?(.*)") or before, after:match("^[^" .. END .. "]*")
  local word = before:match "^.*%f[%a\\](%a+)$"
  if word and not notation.NAMES[word] then before = before .. (#word == 1 and "*" or " ") end
  word = after:match "^%a%a%a+"
  if word and not notation.NAMES[word] then after = " " .. after end
  -- A space alone is no product: "18 \boxed{18}", "(B) \boxed{18}".
  if before:find "[%d)%]}%%] $" or before:find "%f[%a\\]%u $" then before = "" end
  if after:find "^ [%d(]" and not after:find "^ %d+/%d" then after = "" end
  line = (" " .. before .. BOX .. after):gsub("([^%w\\^_}%]]){ ?" .. BOX .. " ?}", "%1" .. BOX)
  return (line:gsub("%f[%w\\](%w*) {", "%1 @"):gsub("^ {?", "")) -- a group that is no argument
end

---The answer that a box gives where it stands.
---@param inside string plain
---@param before string the text before the box, as it is written
---@param after string
---@return string
function boxes.widen(inside, before, after)
  for _, expression in ipairs(expressions.find(clause_of(line_of(before, after)), true)) do
    local left, right = expression:match("^(.*)" .. BOX .. "(.*)$")
    if left then
      if (left == "(" or left == "[") and right:find "^[])]$" then return inside end
      if left == "" and units.read(right) then
        local read = quantity.read(inside)
        return read and not read.unit and quantity.read(inside .. right) and inside .. right or inside
      end
      local is_sum = inside:find "[-+]" and not (left:find "{$" and right:find "^}")
      return (left:find "^{" and "... " or "") .. left .. (is_sum and "(" .. inside .. ")" or inside) .. right
    end
  end
  return inside
end

return boxes
