-- The parts of a report that show what the policy wrote: its samples, and a replay of its best episode.
local files = require "qhost.files"
local html = require "qhost.report.html"
local json = require "qhost.json"
local truncate = require("qhost.text").truncate
local words = require "qhost.report.words"

local episodes = {}

local h = html.tags
local MAX_STEPS, MAX_FRAMES, MAX_FRAME_BYTES, MAX_GIF_BYTES = 24, 2000, 4000, 8 * 2 ^ 20

---@param list any
---@return table[] those of its items that are tables
local function tables_in(list)
  local found = {}
  for _, item in ipairs(type(list) == "table" and list or {}) do
    if type(item) == "table" then found[#found + 1] = item end
  end
  return found
end

---Shows one of `slides` at a time, which the page's script lets the reader choose.
---@param id string
---@param slides qhost.Markup[]
---@param first integer
---@param button? qhost.Markup
---@return qhost.Markup
local function slider(id, slides, first, button)
  local range = h.input { type = "range", min = 1, max = #slides, value = first, ["aria-label"] = id }
  return h.div {
    class = "slides",
    id = id,
    #slides > 1 and h.div { class = "controls", button, range },
    html.each(slides, function(slide, i) return h.div { class = "slide", hidden = i ~= first, slide } end),
  }
end

---@param completion table
---@return qhost.Markup
local function completion_row(completion)
  local count, terms =
    tonumber(completion.count) or 1, json.is_object(completion.terms) and completion.terms or {}
  return h.div {
    class = "row",
    h.div {
      h.b { words.number(completion.reward) },
      count > 1 and h.span { class = "pill", "× " .. words.count(count) },
      completion.finish == "length" and h.span { class = "pill", "cut off" },
      html.each(
        json.keys(terms),
        function(name) return h.div { class = "note", name, " ", words.number(terms[name]) } end
      ),
    },
    h.pre { class = "completion", completion.text },
  }
end

---@param record qhost.report.Record
---@return qhost.Markup?
function episodes.samples(record)
  local entries, slides = record:entries("samples.jsonl", "step", "completions"), {}
  local count = math.min(#entries, MAX_STEPS)
  for i = 1, count do
    local entry = entries[1 + math.floor((i - 1) * (#entries - 1) / math.max(count - 1, 1))]
    local tally = (": %s distinct among %s attempts at one prompt"):format(
      words.number(entry.distinct),
      words.number(entry.attempts)
    )
    slides[i] = html.join {
      h.p { h.b { "Step ", words.count(entry.step) }, tally },
      h.div { class = "row", h.div { "prompt" }, h.pre { class = "prompt", entry.prompt } },
      entry.reference
        and h.div { class = "row", h.div { "reference" }, h.pre { class = "reference", entry.reference } },
      html.each(tables_in(entry.completions), completion_row),
    }
  end
  return slides[1] and h.div { class = "card", slider("samples", slides, #slides) }
end

---@param text any
---@return any
local function clipped(text)
  if type(text) ~= "string" or #text <= MAX_FRAME_BYTES then return text end
  return truncate(text, MAX_FRAME_BYTES) .. "…"
end

---@param record qhost.report.Record
---@return qhost.Markup?
local function animation(record)
  local path = record.folder .. "/best_episode.gif"
  local size = not files.is_folder(path) and files.size(path)
  if not size then return nil end
  if size > MAX_GIF_BYTES then return h.p { "best_episode.gif is too large to go in this page." } end
  local source = html.trusted("data:image/gif;base64," .. html.base64(files.read(path)))
  return h.img { src = source, alt = "The best episode" }
end

---@param record qhost.report.Record
---@return qhost.Markup?
function episodes.replay(record)
  local episode = record:object "best_episode.json" or {}
  local frames, slides, earned = tables_in(episode.frames), {}, 0
  for i = 1, math.min(#frames, MAX_FRAMES) do
    local frame = frames[i]
    earned = earned + (tonumber(frame.reward) or 0)
    local tally = (": reward %s, and %s so far"):format(words.number(frame.reward), words.number(earned))
    slides[i] = html.join {
      h.p { h.b { ("Turn %d of %d"):format(i, #frames) }, tally },
      h.div { class = "row", h.div { "sees" }, h.pre { class = "frame", clipped(frame.text) } },
      h.div { class = "row", h.div { "does" }, h.pre { class = "action", clipped(frame.action) } },
    }
  end
  if not slides[1] then return nil end
  return h.div {
    class = "card replay",
    h.p {
      ("Reward %s, at step %s."):format(words.number(episode.reward), words.number(episode.step)),
      #frames > MAX_FRAMES and (" Its first %d turns are shown."):format(MAX_FRAMES),
    },
    animation(record),
    slider("replay", slides, 1, h.button { type = "button", "Play" }),
  }
end

return episodes
