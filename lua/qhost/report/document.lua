-- The frame of a report: its style, its script, and a Content Security Policy that allows nothing else.
local files = require "qhost.files"
local html = require "qhost.report.html"
local system = require "qhost.native.system"

local document = {}

local h = html.tags

---How every report begins.
document.SIGNATURE =
  '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="qhost">'

local STYLE = [[
* { box-sizing: border-box }
body { max-width: 1280px; margin: 0 auto; padding: 20px 24px 40px; background: #f6f8fa; color: #1f2328;
  font: 14px/1.45 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 22px }
h2, summary { margin: 24px 0 8px; font-size: 16px; font-weight: 600 }
summary { cursor: pointer }
p { margin: 0 0 8px }
header p, footer, .note, .tile span, .row > div, th, figcaption span, .phases span { color: #59636e }
b { color: #1f2328 }
header { margin-bottom: 14px }
footer { margin-top: 24px }
.note { margin-top: 8px; font-size: 12px }
.card { min-width: 0; margin: 0; padding: 12px 14px; border: 1px solid #d8dee4; border-radius: 8px;
  background: #fff; overflow-x: auto }
.grid, .pair, .tiles { display: grid; gap: 12px }
.grid { grid-template-columns: repeat(3, 1fr); grid-auto-flow: dense }
.pair { grid-template-columns: repeat(auto-fit, minmax(min(460px, 100%), 1fr)); align-items: start }
.pair > * { min-width: 0 }
.tiles { grid-template-columns: repeat(auto-fit, minmax(160px, 1fr)) }
.wide { grid-column: span 2 }
@media (max-width: 900px) { .grid { grid-template-columns: 1fr 1fr } }
@media (max-width: 560px) { .grid { grid-template-columns: 1fr } .wide { grid-column: auto } }
.tile b { display: block; font-size: 20px }
.tile span { display: block; font-size: 12px }
figure.card { display: flex; flex-direction: column; justify-content: space-between; padding: 10px 0 2px }
figure svg { display: block; width: 100%; height: auto }
figcaption { padding: 0 14px }
figcaption b { margin-right: 10px }
figcaption span, .phases span { display: inline-block; margin-right: 10px; font-size: 12px }
.swatch { display: inline-block; width: 12px; margin-right: 5px; vertical-align: middle }
.phases { margin-bottom: 12px }
.bar { display: flex; height: 14px; margin-bottom: 6px; border-radius: 4px; overflow: hidden }
.pill { display: inline-block; margin-left: 6px; padding: 1px 9px; border-radius: 12px; background: #eaeef2;
  color: #424a53; font-size: 12px; font-weight: 600; vertical-align: middle; white-space: nowrap }
.running, .trained { background: #ddf4ff; color: #0550ae }
.finished { background: #dafbe1; color: #116329 }
.failed, .alarm { background: #ffebe9; color: #a40e26 }
.caution { background: #fff8c5; color: #6c4400 }
.banner { margin-bottom: 12px; padding: 10px 14px; border-left: 5px solid; border-radius: 6px }
.banner b { margin-right: 6px; color: inherit; font-size: 16px }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 5px 14px 5px 0; text-align: left; vertical-align: top; overflow-wrap: break-word }
th { font-weight: 500 }
tr + tr { border-top: 1px solid #eaeef2 }
pre { max-height: 24em; margin: 0; padding: 5px 9px; border-radius: 6px; background: #f6f8fa; overflow: auto;
  font: 13px/1.4 ui-monospace, monospace; white-space: pre-wrap }
.row { display: grid; grid-template-columns: 110px minmax(0, 1fr); align-items: baseline; margin-top: 6px }
.prompt { color: #59636e }
.controls { display: flex; gap: 10px; margin-bottom: 8px }
.controls input { flex: 1; accent-color: #0072b2 }
.controls button { width: 5em }
.replay img { display: block; max-width: 100%; margin-bottom: 8px; image-rendering: pixelated }
]]

local SCRIPT = [[
"use strict";
// What the reader chose outlasts a reload. A browser may refuse storage to a local file.
const chosen = (key, value) => {
  try {
    key = `${location.pathname}#${key}`;
    return value === undefined ? sessionStorage.getItem(key) : sessionStorage.setItem(key, value);
  } catch { return null; }
};
let playing = null;

for (const box of document.querySelectorAll(".slides:has(input)")) {
  const range = box.querySelector("input"), button = box.querySelector("button");
  const slides = box.querySelectorAll(".slide"), initial = range.value;
  const show = () => slides.forEach((slide, i) => { slide.hidden = i + 1 != range.value; });
  const pause = () => { clearInterval(playing); playing = null; button.textContent = "Play"; };
  range.value = chosen(box.id) || initial;
  show();
  range.oninput = () => { show(); chosen(box.id, range.value == initial ? "" : range.value); };
  if (button) button.onclick = () => {
    if (playing) return pause();
    if (range.value == range.max) range.value = 1;
    show();
    button.textContent = "Pause";
    playing = setInterval(() => {
      range.stepUp();
      show();
      if (range.value == range.max) pause();
    }, Math.max(60, Math.min(400, 20000 / slides.length)));
  };
}

for (const details of document.querySelectorAll("details")) {
  details.open = chosen(details.id) == "true";
  details.ontoggle = () => chosen(details.id, details.open);
}

// A job that was killed can't say so, and its page grows old. After the last step, a summary may never come.
const { live, written } = document.body.dataset, age = Math.max(0, Date.now() / 1000 - written);
if (live == "running" && age > 120) {
  document.getElementById("age").textContent = ` · no news for ${Math.round(age / 60)} minutes`;
}
if (live == "running" || (live && age < 3600)) {
  setInterval(() => {
    if (!playing && getSelection().isCollapsed) location.reload();
  }, 1000 * Math.min(600, Math.max(5, age / 10)));
}
]]

---@return string
local function content_policy()
  local digest = files.digest("/dev/null", "sha256", SCRIPT)
  local hash = html.base64((digest:gsub("..", function(byte) return string.char(tonumber(byte, 16)) end)))
  return ("default-src 'none'; script-src 'sha256-%s'; style-src 'unsafe-inline'; img-src data:; base-uri 'none'; form-action 'none'"):format(
    hash
  )
end

---@param title string
---@param body qhost.Markup
---@param live? qhost.report.Status with it, the page reloads itself
---@return string
function document.wrap(title, body, live)
  return html.join({
    html.trusted(document.SIGNATURE),
    h.meta { ["http-equiv"] = "Content-Security-Policy", content = html.trusted(content_policy()) },
    h.meta { name = "viewport", content = "width=device-width, initial-scale=1" },
    live == "running" and h.noscript { h.meta { ["http-equiv"] = "refresh", content = "30" } },
    h.title { title },
    h.style { html.trusted(STYLE) },
    html.trusted "</head>\n",
    h.body {
      ["data-live"] = live,
      ["data-written"] = os.time(),
      body,
      h.footer { ("Written by qhost %s at %s."):format(system.version, os.date "%F %T %Z") },
      h.script { html.trusted(SCRIPT) },
    },
    html.trusted "</html>\n",
  }).source
end

return document
