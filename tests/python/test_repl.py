"""Completion, help, Ctrl-C in long calls, and running a recipe again."""

import json
import re

import pytest
from conftest import ROOT
from terminal import CTRL_C, CTRL_D

RECIPE = """
local q = require "qhost"
local cfg = q.config { out = "run", steps = 2, lr = 0.01, note = "none" }
local model = q.load "builtin:glm-mini"
local policy = model:lora { rank = 16 }
local run = q.run(policy, cfg)
for _ in run:steps(cfg.steps) do
  local batch = { policy:sample({ { 1, 2 } }, { max_tokens = 3 })[1][1], model:sample({ { 3 } }, { max_tokens = 3 })[1][1] }
  local stats = policy:backward(batch, function(t) return -t.logp:sum() * require("beside").weight end)
  run:log(stats, policy:step { lr = cfg.lr }, { weight = require("beside").weight })
end
"""


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/r.lua").write_text(RECIPE)
    (tmp_path / "mine/beside.lua").write_text("return { weight = 1 }")
    return "mine/r.lua"


def column(folder, name):
    return [json.loads(line)[name] for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_tab_completes_names_fields_and_methods(terminal):
    repl = terminal()
    repl.prompt()
    repl.enter("local generator, list = q.ran\t.ne\t1), { { some_field = 7, ['so\\27[2J'] = 1 } }")
    assert repl.enter("gene\t:integ\t5, 5)") == "5\n"
    assert repl.enter("1 .. list[1].so\t") == '"17"\n'
    assert repl.enter("list[#lis\t].some_field") == "7\n"
    repl.send("generator:\t")
    choices = repl.expect("> generator:")
    assert "uniform(" in choices and "shuffle(" in choices and "state" not in choices


def test_the_reference_is_current(run_qhost, tmp_path):
    assert run_qhost(ROOT / "tools/make_reference.lua", "out=reference.md").returncode == 0
    fresh = (tmp_path / "reference.md").read_text()
    assert fresh == (ROOT / "docs/reference.md").read_text(), "run: build/qhost tools/make_reference.lua"
    assert not re.search(r"[`.:]_\w", fresh), "a private name is in the reference"


def test_no_two_types_have_one_name():
    """The reference, and the language server, would take them for one."""
    sources = "\n".join(path.read_text() for path in (ROOT / "lua").rglob("*.lua"))
    names = re.findall(r"---@(?:class|alias) (qhost\.[A-Z][\w.]*)", sources)
    assert {name for name in names if names.count(name) > 1} == set()


def test_nothing_that_is_printed_drives_the_terminal(terminal):
    repl = terminal()
    repl.prompt()
    repl.enter(r"text = 'a\27]0;title\7\194\155b\r'")
    for typed in (
        "text",
        "print(text)",
        "_ = io.write(text, '\\n')",
        "error(text)",
        "{ [text] = text }",
        "setmetatable({}, { __tostring = function() return text end })",
        "help(text)",
        "help { text }",
    ):
        shown = repl.enter(typed)
        assert "title" in shown and not re.search("[\x07\x1b\x9b]", shown), typed


@pytest.mark.parametrize(
    "typed, expected",
    [
        ("help()", ["rerun()"]),
        ("help(q)", ["q.load(name: string, opts?: LoadOptions): Model", "q.schedule"]),
        ("help(q.random)", ["q.random.new(", "Seeded random numbers"]),
        ("help(q.load)", ["name: a Hugging Face folder", "max_memory_gib?: number"]),
        ("help(q.schedule.linear)", ["q.schedule.linear(opts: { from: number"]),
        ("help(q.random.new(1))", ["random:uniform(): number", "Uniform in [0, 1)."]),
        ("help(q.load('builtin:glm-mini'):lora())", ["policy:step(opts: StepOptions)", "rank: integer"]),
        ("help(q.load('builtin:glm-mini'):lora().step)", ["policy:step(", "max_grad_norm?: number"]),
        ("help 'vector:min'", ["vector:min(right: Operand): Vector"]),
        ("help(dofile 'own.lua')", ["twice(x: number)", "Doubles it."]),
        ("help 'q.laod'", ["did you mean 'q.load'?"]),
        ("help(nil)", ["nil"]),
    ],
)
def test_help(run_qhost, tmp_path, typed, expected):
    (tmp_path / "own.lua").write_text(
        "---Doubles it.\n---@param x number\nlocal function twice(x) end\nreturn twice"
    )
    result = run_qhost(input=typed)
    shown = result.stdout + result.stderr
    assert all(part in shown for part in expected) and "_handle" not in shown, shown


@pytest.mark.parametrize("ranks", ["1", "2"])
def test_ctrl_c_stops_long_calls_and_keeps_the_model(terminal, ranks):
    repl = terminal("--device", "cpu", "--ranks", ranks, OMP_NUM_THREADS="1")
    repl.prompt()
    repl.enter("model = q.load 'builtin:glm-mini' policy = model:lora { rank = 4 }")
    repl.enter("batch = {} for i = 1, 10000 do batch[i] = { tokens = { i % 199, i % 197 } }")
    repl.enter("for j = 3, 60 do batch[i].tokens[j] = j end end")
    repl.enter("function loss(t) return -t.logp:sum() end")
    norm = "policy:backward({ batch[1] }, loss).tokens, policy:step { lr = 0 }.grad_norm"
    expected = repl.enter(norm)
    for call, label in (("policy:score(batch)", "score"), ("policy:backward(batch, loss)", "backward")):
        repl.send(call + "\r")
        repl.expect(f"\r{label} ")
        repl.send(CTRL_C)
        assert "qhost: interrupted" in repl.prompt()
    assert repl.enter(norm).endswith(expected)
    repl.send(CTRL_D)
    assert repl.wait() == 0


@pytest.mark.parametrize("ranks", ["1", "2"])
def test_ctrl_c_stops_a_load(terminal, run_qhost, tmp_path, ranks):
    folder = run_qhost("-e", "print(q.load('builtin:glm-mini').folder)").stdout.strip()
    with open(f"{folder}/config.json") as file:
        config = json.load(file)
    # Weights that are drawn as they load, in enough layers for that to take a while.
    config = {key: value for key, value in config.items() if not isinstance(value, list)}
    (tmp_path / "config.json").write_text(
        json.dumps({**config, "num_hidden_layers": 250, "n_routed_experts": 128})
    )
    repl = terminal("--device", "cpu", "--ranks", ranks, OMP_NUM_THREADS="1")
    repl.prompt()
    repl.enter("small = q.load 'builtin:glm-mini'")
    repl.enter("require('qhost.model').locate = function() return '.', false end")
    repl.send("q.load 'large'\r")
    repl.expect("\rloading ")
    repl.send(CTRL_C)
    shown = repl.prompt()
    assert "qhost: interrupted" in shown and "100%" not in shown
    assert repl.enter("#small:score { { tokens = { 1, 2 } } }") == "1\n"


@pytest.mark.parametrize("ranks", ["1", "2"])
def test_rerun_keeps_the_base_and_frees_the_rest(run_qhost, tmp_path, recipe, ranks):
    typed = """
    first, held = model, model:memory().held_gib
    rerun { out = "same" }
    require("qhost.files").write("mine/beside.lua", "return { weight = 2 }")
    rerun { steps = 3 }
    rerun { stpes = 4 }
    assert(policy:score { { tokens = { 1, 2 } } })
    rerun { out = "third" }
    print(rawequal(model, first), model:memory().held_gib < held * 1.2, cfg.note, cfg.steps)
    print(require("qhost.files").try_lock "same/run.lock" ~= nil)
    """
    result = run_qhost("--device", "cpu", "--ranks", ranks, "-i", recipe, "note=given", input=typed)
    assert result.stdout.endswith("true\ttrue\tgiven\t3\ntrue\n"), result.stderr
    assert re.findall("qhost: .*", result.stderr) == [
        "qhost: unknown config key 'stpes' (did you mean 'steps'?)"
    ]
    assert column(tmp_path / "same", "weight") == [1, 1, 2]
    assert column(tmp_path / "same", "loss")[:2] == column(tmp_path / "run", "loss")


def test_rerun_survives_a_broken_edit_and_loads_another_model_afresh(run_qhost, tmp_path, recipe):
    (tmp_path / "fails.lua").write_text(
        'local model = require("qhost").load "builtin:glm-mini"\nerror "late"'
    )
    (tmp_path / "syntax.lua").write_text("local = 1")
    (tmp_path / "other.lua").write_text(
        'local model = require("qhost").load("builtin:glm-mini", { exact = true })'
    )
    typed = f"""
    rerun "{recipe}"
    first = model
    rerun "syntax.lua"
    policy.rank
    rerun "fails.lua"
    rawequal(model, first), rawequal(q.load "builtin:glm-mini", first)
    rerun "other.lua"
    rawequal(model, first)
    """
    assert run_qhost(input=typed).stdout == "16\ntrue\tfalse\nfalse\n"


def test_the_copy_of_a_recipe_has_its_modules(run_qhost, tmp_path, recipe):
    assert run_qhost(recipe).returncode == 0
    (tmp_path / "mine/beside.lua").unlink()
    assert run_qhost("run/recipe.lua", "steps=3").returncode == 0
    assert column(tmp_path / "run", "weight") == [1, 1, 1]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_recipes_help_has_its_comments(run_qhost, tmp_path, newline):
    source = """-- Trains.
--
-- Twice.\x1b[2J
local q = require "qhost" -- not this
local cfg = q.config {
  a = "x -- y", -- after
  -- above, and
  -- on two lines
  b = { c = 1 },
  c = 2,
}
local c = 3 -- nor this
"""
    (tmp_path / "r.lua").write_text(source, newline=newline)
    shown = run_qhost("r.lua", "--help").stdout
    assert shown.startswith("Trains.\n\nTwice.\\027[2J\n\nusage:")
    assert "  a=x -- y     after\n  b={ c = 1 }  above, and on two lines\n  c=2\n" in shown
