"""report.html and `qhost report`, as headless Chromium shows them."""

import io
import json
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from browser import Browser
from PIL import Image
from scripted_run import lua, read_lines, write_recipe

ROOT = Path(__file__).resolve().parents[2]
HOSTILE = (
    "\n</pre></script></title><script>window.harmed = 1</script><img src=x.png onerror='window.harmed = 1'>"
    '"><svg onload="window.harmed = 1"><!-- &amp; %s ]]> é界\x1b[2J\x1b]0;title\x07\x9b'
)
SHOWN = HOSTILE.replace("\x1b", "\\027").replace("\x07", "\\007").replace("\x9b", "\\194\\155")
CHARTS = "[...document.querySelectorAll('section figure')].map(figure => figure.dataset.metric)"

# Four attempts, which from step `collapse` on are all the same poor one.
ATTEMPTS = """
local group = {}
for i = 1, 4 do
  local reward = step >= cfg.collapse and 1 or step + i
  group[i] = { reward = reward, text = "answer " .. reward, tokens = { 7, 8, reward }, mask = { 0, 0, 1 } }
end
run:log(q.rl.reward_stats { group }, { entropy = step >= cfg.collapse and 0 or 1, tokens = 4 })
if step == cfg.fail_at then error "boom" end
if step == cfg.kill_at then os.execute("kill -" .. cfg.signal .. " $PPID") end
"""
SETTINGS = 'collapse = 1e9, fail_at = 0, kill_at = 0, signal = "KILL", server = ""'


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not shutil.which("chromium"):
        pytest.skip("chromium is missing")
    opened = Browser(tmp_path_factory.mktemp("profile"))
    yield opened
    opened.close()


@pytest.fixture
def train(run_qhost, tmp_path):
    write_recipe(tmp_path, ATTEMPTS, SETTINGS)

    def run(*arguments, status=0):
        done = run_qhost("r.lua", *arguments)
        assert done.returncode == status, done.stderr
        return done

    return run


def red_share(browser):
    """Of the first screen's pixels."""
    colours = Image.open(io.BytesIO(browser.screenshot())).convert("RGB").getcolors(1 << 24)
    return sum(count for count, (r, g, b) in colours if r > g + 12 and r > b + 12) / (1280 * 900)


def test_a_real_run_has_every_part(browser, run_qhost, tmp_path):
    settings = ["steps=3", "save_every=1", "rank=4", "plan=4", "group_size=4", "out=run"]
    done = run_qhost(ROOT / "recipes/single_prompt.lua", *settings)
    assert done.returncode == 0 and "warning: " not in done.stderr, done.stderr
    metrics, page = read_lines(tmp_path / "run/metrics.jsonl"), tmp_path / "run/report.html"
    for step in metrics:
        phases = dict(step["phase_seconds"])
        assert (phases.pop("checkpoint", 0) > 0) == (step["step"] > 1)
        assert set(phases) == {"sampling", "backward", "optimizer", "other"} and min(phases.values()) > 0
        assert sum(phases.values()) == pytest.approx(step["seconds"], abs=1e-5)
        memory = step["memory_gib"]
        assert 0 < memory["device"] <= memory["device_peak"] and memory["host"] > 0.001

    browser.open(page)
    assert browser.texts("h1") == ["run finished"] and browser.value("document.body.dataset.live") is None
    wanted = {"reward_mean", "entropy", "loss", "gradient_shares/", "phase_seconds/", "memory_gib/"}
    assert wanted <= set(browser.value(CHARTS))
    assert browser.texts(".tile b")[1] == f"{metrics[-1]['reward_mean']:.4g}"
    assert ["plan", "4"] in browser.rows("config") and ["steps", "3"] in browser.rows("summary")
    frames = json.loads((tmp_path / "run/best_episode.json").read_text())["frames"]
    assert browser.texts(".frame") == [frame["text"] for frame in frames]
    kept = [each for entry in read_lines(tmp_path / "run/samples.jsonl") for each in entry["completions"]]
    assert browser.texts(".completion") == [each["text"] for each in kept] and len(kept) >= 3
    assert (browser.requests(), browser.complaints()) == ([page.as_uri()], [])
    browser.open(page, width=400)
    assert browser.value("document.documentElement.scrollWidth") == 400


def test_a_collapse_shows_at_a_glance(browser, train, tmp_path):
    train("out=healthy", "steps=20")
    browser.open(tmp_path / "healthy/report.html")
    assert browser.texts("#verdict") == [] and red_share(browser) < 0.005

    train("out=collapsed", "steps=20", "collapse=11")
    browser.open(tmp_path / "collapsed/report.html")
    assert browser.texts("#verdict b") == ["Collapsed at step 11."] and red_share(browser) > 0.1
    assert "The mean reward is 1; its best was 12.5, at step 10." in browser.texts("#verdict")[0]
    assert [row[0] for row in browser.rows("warnings")] == ["Kind", "degenerate_groups", "frozen_reward"]
    assert browser.texts("#samples .slide:not([hidden]) .pill") == ["× 4"]


def test_what_a_model_or_a_file_says_stays_text(browser, run_qhost, tmp_path):
    gif = io.BytesIO()
    Image.new("P", (5, 3)).save(gif, "GIF")
    step = f"""
    local text = {lua(HOSTILE)}
    local frames = {{}}
    for i = 1, 3 do frames[i] = {{ text = text .. i, action = text, reward = 1 }} end
    local environment = {{ gif = function() return {lua(gif.getvalue())} end }}
    run:log(q.rl.reward_stats {{ {{ {{ reward = 3, frames = frames, environment = environment, text = text }} }} }})
    run:log {{ [text] = 1, terms = {{ [text] = 1, b = 2 }}, phase_seconds = {{ [text] = 1e3 }} }}
    run:log {{ warnings = {{ {{ kind = text, message = {{ source = text }} }} }} }}
    """
    ending = f"run:finish {{ before = {{ [{lua(HOSTILE)}] = 1 }}, after = {{ [{lua(HOSTILE)}] = 2 }} }}"
    write_recipe(tmp_path, step, f"note = {lua(HOSTILE)}", ending)
    out = "<i>\x1b[31m'\""
    trained = run_qhost("r.lua", f"out={out}", "steps=2")
    change = {"id": 1, "after_step": 1, "time": HOSTILE, "changed": [HOSTILE], "code": []}
    (tmp_path / out / "attach.jsonl").write_text(json.dumps(change) + "\n\x1b\n")
    results = [trained, run_qhost("report", out), run_qhost("report", out, out), run_qhost("report", out * 2)]
    assert [done.returncode for done in results] == [0, 0, 0, 1], trained.stderr
    assert not set("\x1b\x07\x9b") & set("".join(done.stdout + done.stderr for done in results))

    for page in tmp_path / "comparison.html", tmp_path / out / "report.html":
        assert b"\x1b" not in page.read_bytes()
        browser.open(page)
        assert browser.value("[window.harmed, document.scripts.length]") == [None, 1]
        assert browser.texts("[onerror], [onload], h1 i") == [] and browser.complaints() == []
        assert len([url for url in browser.requests() if not url.startswith("data:image/gif")]) == 1
        assert browser.rows("changes")[1][-2:] == [SHOWN, SHOWN] and SHOWN in browser.rows("warnings")[1]
    assert browser.texts(".completion") == [SHOWN] * 2 and ["note", SHOWN] in browser.rows("config")
    assert browser.value("[...document.images].map(image => image.naturalWidth)") == [5]

    shown = "#replay .slide:not([hidden]) .frame"
    assert browser.texts(shown) == [SHOWN + "1"]
    assert (
        browser.value("const play = document.querySelector('button'); play.click(); play.textContent")
        == "Pause"
    )
    browser.wait_for("play.textContent == 'Play'")
    assert browser.texts(shown) == [SHOWN + "3"]
    browser.value("const at = document.querySelector('#replay input'); at.value = 2; at.oninput()")
    assert browser.texts(shown) == [SHOWN + "2"]

    # Were something to get through, the page's policy would still refuse it.
    page.write_text(page.read_text().replace("<footer>", "<script>window.harmed = 1</script><footer>"))
    browser.open(page)
    assert browser.value("window.harmed") is None and "script-src" in str(browser.complaints())


def test_a_live_page_follows_the_run(browser, qhost, run_qhost, tmp_path):
    write_recipe(tmp_path, "run:log { loss = 1 / step } if step == 2 then print 'waiting' io.read() end")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([qhost, "r.lua"], cwd=tmp_path, **pipes) as job:
        assert job.stdout.readline() == b"waiting\n"
        written_by_job = (tmp_path / "run/report.html").read_text()
        assert run_qhost("report", "run").returncode == 0
        browser.open(tmp_path / "run/report.html")
        assert 'data-live="running"' in written_by_job and browser.texts("h1") == ["run running"]
        job.communicate()
    browser.wait_for(
        "document.querySelector('h1').textContent == 'run finished' && document.querySelector('footer')"
    )
    assert browser.texts(".tile b")[:3] == ["6", "0.1667", "1 → 2.5"]
    assert browser.texts("h2") == ["Learning", "Speed and memory", "Summary", "Config"]


@pytest.mark.parametrize(
    "settings, status, shown",
    [(["kill_at=3", "signal=TERM"], -signal.SIGTERM, "stopped"), (["fail_at=4"], 1, "failed")],
)
def test_a_stop_or_an_error_writes_the_page(browser, train, tmp_path, settings, status, shown):
    train(*settings, status=status)
    browser.open(tmp_path / "run/report.html")
    assert (browser.texts("h1"), browser.texts(".tile b")[0]) == ([f"run {shown}"], "3")
    assert browser.value("document.body.dataset.live") is None


def test_an_overlay_of_old_and_unfinished_runs(browser, train, run_qhost, tmp_path):
    train("out=a", "server=http://me:hunter2@localhost/score?key=hunter2")
    train("out=b", "collapse=3", "kill_at=6", status=-signal.SIGKILL)
    with (tmp_path / "b/metrics.jsonl").open("a") as file:
        file.write('{"step":6,"reward_m')
    done = run_qhost("report", "a/", "b", "--out", "pages/both.html")
    assert (done.returncode, done.stdout, done.stderr) == (0, "pages/both.html\n", "")
    browser.open(tmp_path / "pages/both.html")
    assert [row[:4] for row in browser.rows("runs")[1:]] == [
        ["a", "finished", "6", "8.5"],
        ["b", "stoppedcollapsed", "5", "1"],
    ]
    assert browser.rows("differences") == [
        ["Setting", "a", "b"],
        ["collapse", "1000000000", "3"],
        ["kill_at", "0", "6"],
        ["server", "http://…@localhost/score?…", ""],
    ]
    lines = "document.querySelectorAll('[data-metric=reward_mean] polyline')"
    assert browser.value(f"[...{lines}].map(line => line.points.length)") == [6, 5]
    assert (
        "hunter2" not in (tmp_path / "pages/both.html").read_text() + (tmp_path / "a/report.html").read_text()
    )

    released = sorted(ROOT.glob("tests/released/format1/*/run"))
    assert run_qhost("report", *released, "a").stdout == "comparison.html\n"
    browser.open(tmp_path / "comparison.html")
    assert browser.rows("differences")[1] == [
        "(recipe)",
        "grpo_dapo.lua",
        "grpo_text.lua",
        "sft.lua",
        "r.lua",
    ]
    assert run_qhost("report", released[-1], "--out=sft.html").returncode == 0
    browser.open(tmp_path / "sft.html")
    assert browser.value(CHARTS) == ["loss", "entropy", "grad_norm", "lr", "tokens_per_s"]


def test_a_long_run_makes_a_small_page_that_keeps_its_spike(browser, run_qhost, tmp_path):
    lines = (json.dumps({"step": step, "grad_norm": 900 if step == 12345 else 1}) for step in range(1, 30001))
    (tmp_path / "metrics.jsonl").write_text("\n".join(lines))
    assert run_qhost("report", ".").returncode == 0
    assert (tmp_path / "report.html").stat().st_size < 30_000
    browser.open(tmp_path / "report.html")
    assert browser.texts(".tile b") == ["30,000"] and "1000" in browser.texts("figure text")


def test_damaged_files_cost_only_their_part(browser, train, run_qhost, tmp_path):
    train()
    lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    lines[2:2] = ["[1]", '{"step":"x"}', "{", ""]
    (tmp_path / "run/metrics.jsonl").write_text("\ufeff" + "\r\n".join(lines))
    (tmp_path / "run/config.json").write_text("[")
    (tmp_path / "run/best_episode.json").write_text('{"frames":[3,{"text":{},"reward":[]}],"step":null}')
    (tmp_path / "run/samples.jsonl").write_text('{"step":1,"completions":[1,{"count":{}}]}\n{"step":2}\n')
    done = run_qhost("report", "run")
    assert done.returncode == 0 and "metrics.jsonl has 3 damaged lines" in done.stderr
    browser.open(tmp_path / "run/report.html")
    assert len(browser.texts(".problem")) == 3
    assert browser.value("document.querySelector('[data-metric=reward_mean] polyline').points.length") == 6


@pytest.mark.parametrize(
    "arguments, status, message",
    [
        ([], 2, "usage: qhost report RUN_DIR ..."),
        (["missing"], 1, "there is no folder 'missing'"),
        (["."], 1, ". is not a run's folder"),
        (["run", "--out", "run"], 1, "run is a folder"),
        (["run", "--out", "run/metrics.jsonl"], 1, "isn't a report of qhost's, so it is left alone"),
        (["run", "--out="], 2, "--out needs a file's path"),
    ],
)
def test_mistakes_are_named(run_qhost, tmp_path, arguments, status, message):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/metrics.jsonl").write_text('{"step":1}\n')
    done = run_qhost("report", *arguments)
    assert (done.returncode, done.stdout) == (status, "") and message in done.stderr
    assert (tmp_path / "run/metrics.jsonl").read_text() == '{"step":1}\n'


def test_a_run_outlives_its_report_and_spares_a_recipes_own_files(run_qhost, tmp_path):
    own = 'if step == 1 then files.write("run/samples.jsonl", "mine\\n") files.write("run/report.html", "mine") end'
    write_recipe(tmp_path, own + ATTEMPTS, SETTINGS)
    for steps in 4, 8:
        done = run_qhost("r.lua", f"steps={steps}")
        assert done.returncode == 0 and done.stderr.count("warning: the run goes on") == 2, done.stderr
        assert len(read_lines(tmp_path / "run/metrics.jsonl")) == steps
        assert [(tmp_path / "run" / name).read_text() for name in ("samples.jsonl", "report.html")] == [
            "mine\n",
            "mine",
        ]


def test_samples_thin_out_and_are_rewound(train, tmp_path):
    train("out=unbroken", "steps=130", "save_every=25")
    train("steps=130", "save_every=25", "kill_at=40", status=-signal.SIGKILL)
    with (tmp_path / "run/samples.jsonl").open("a") as file:
        file.write('{"attem')
    train("steps=130", "save_every=25")
    kept = read_lines(tmp_path / "run/samples.jsonl")
    assert kept == read_lines(tmp_path / "unbroken/samples.jsonl")
    assert [entry["step"] for entry in kept] == [*range(1, 32), *range(32, 64, 2), *range(64, 129, 4), 130]
    assert kept[0]["prompt"] == "7 8" and [each["reward"] for each in kept[0]["completions"]] == [5, 4, 3, 2]


def test_a_long_sample_keeps_its_ends(run_qhost, tmp_path):
    write_recipe(
        tmp_path, 'run:log(q.rl.reward_stats { { { reward = 1, text = "<" .. ("界"):rep(1e4) .. ">" } } })'
    )
    assert run_qhost("r.lua", "steps=1").returncode == 0
    (entry,) = read_lines(tmp_path / "run/samples.jsonl")
    assert entry["completions"][0]["text"] == f"<{'界' * 333}\n[28002 bytes left out]\n{'界' * 333}>"
