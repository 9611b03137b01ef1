"""The command line: flags, settings, exit statuses and messages."""

import json
import re
import shutil
import signal
import subprocess

import pytest
from conftest import ROOT

SETTINGS = """\
local config = require "qhost.config"
local cfg = config { steps = 3, name = "a", fast = true, out = false, extra = false, betas = { 0.9, 0.99 } }
print(require("qhost.json").encode(cfg))
"""


@pytest.fixture
def recipe(run_qhost, tmp_path):
    def run(source, *arguments):
        (tmp_path / "r.lua").write_text(source)
        return run_qhost("r.lua", *arguments)

    return run


def outcome(result):
    return result.returncode, result.stderr


def test_help_and_version(run_qhost):
    assert re.fullmatch(r"qhost \d+\.\d+\.\d+\n", run_qhost("--version").stdout)
    for arguments in (["--help"], ["-h"], ["quantize", "--help"]):
        result = run_qhost(*arguments)
        assert result.returncode == 0 and "qhost quantize SRC DST" in result.stdout


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--devcie cpu", "unknown flag '--devcie' (did you mean '--device'?)"),
        ("--device tpu", "--device must be cpu or cuda, got 'tpu'"),
        ("--kernels fast", "--kernels must be auto or portable, got 'fast'"),
        ("--device", "--device needs a value"),
        ("--version=2", "--version takes no value"),
        ("--ranks 5000", "--ranks must be at most 4096"),
        ("--ranks 1.5", "--ranks must be a positive integer"),
        ("--parallel ep=1,ep=4", "--parallel gives ep twice"),
        ("--parallel ept=1", "did you mean 'ep'"),
        ("--parallel 4", "--parallel takes sizes such as"),
        ("r.lua steps 5", "unexpected argument 'steps'"),
        ("quantise a b", "'quantise' is neither a recipe nor a command"),
        ("quantize a", "usage: qhost quantize SRC DST"),
        ("quantize a b --modules x,,y", "--modules takes names joined by commas"),
        ("r.lua --modules x", "--modules belongs to qhost quantize"),
        ("steps=5", "steps=5 needs a recipe"),
    ],
)
def test_usage_errors(run_qhost, arguments, message):
    result = run_qhost(*arguments.split())
    assert result.returncode == 2
    assert message in result.stderr and result.stderr.count("\n") == 1


def test_flags_stand_anywhere(recipe):
    source = "local launch = require 'qhost.launch' print(launch.device, launch.recipe)"
    result = recipe(source, "--ranks", "1", "--device=cpu", "--parallel", "tp=1, ep=1,etp=1")
    assert result.stdout == "cpu\tr.lua\n"


def test_the_kernels_flag_overrides_the_variable(run_qhost):
    show, variables = ["-e", "print(os.getenv 'QHOST_KERNELS')"], {"QHOST_KERNELS": "portable"}
    assert run_qhost(*show, env=variables).stdout == "portable\n"
    assert run_qhost(*show, "--kernels=auto", env=variables).stdout == "auto\n"


def test_code_runs_in_order_and_may_make_globals(recipe):
    assert recipe("print(x)", "-e", "x = 1", "-e", "x = x + 1").stdout == "2\n"


@pytest.mark.parametrize(
    "override, value",
    [
        ("steps=1e3", 1000),
        ("steps=-2", -2),
        ("name=007", "007"),
        ("name=a=b c", "a=b c"),
        ("name=", ""),
        ("fast=false", False),
        ("out=2024", "2024"),
        ("out=false", "false"),
        ("extra=0.5", 0.5),
        ("extra=true", True),
        ("extra=False", False),
        ("extra=nan", "nan"),
    ],
)
def test_overrides_take_the_type_of_their_default(recipe, override, value):
    defaults = json.loads(recipe(SETTINGS).stdout)
    assert json.loads(recipe(SETTINGS, override).stdout) == defaults | {override.split("=")[0]: value}


@pytest.mark.parametrize(
    "override, message",
    [
        ("setps=1", "unknown config key 'setps' (did you mean 'steps'?)"),
        ("steps=ten", "steps must be a number, got 'ten'"),
        ("steps=1,5", "steps must be a number, got '1,5'"),
        ("steps=nan", "steps must be a number, got 'nan'"),
        ("fast=1", "fast must be true or false, got '1'"),
        ("extra=no", "extra must be true or false, got 'no'"),
        ("out=", "out= needs a value"),
        ("betas=1", "betas is a table, so it can only be changed in the recipe"),
    ],
)
def test_bad_overrides(recipe, override, message):
    assert outcome(recipe(SETTINGS, override)) == (2, f"qhost: {message}\n")


@pytest.mark.parametrize("use", ["print(cfg.step)", "cfg.step = 1"])
def test_unknown_config_key(recipe, use):
    message = "qhost: r.lua:4: unknown config key 'step' (did you mean 'steps'?)\n"
    assert outcome(recipe(SETTINGS + use)) == (1, message)


@pytest.mark.parametrize(
    "source, output", [("print(1)", ""), ("print('config')", "config\n"), ("os.exit(0) -- config", "")]
)
def test_unused_override(recipe, source, output):
    result = recipe(source, "steps=1")
    assert outcome(result) == (2, "qhost: steps=1 has no effect: r.lua doesn't call q.config\n")
    assert result.stdout == output


def test_recipe_help_lists_settings_and_runs_no_further(recipe):
    result = recipe(SETTINGS + "error('ran')", "--help")
    assert outcome(result) == (0, "")
    assert "  name=a\n  out=false\n  steps=3\n" in result.stdout
    assert recipe("error('ran')", "--help").stdout == "r.lua has no settings\n"


@pytest.mark.parametrize(
    "source, message",
    [
        ("\nerror('boom')", "r.lua:2: boom"),
        ("local x =\n= 1", "r.lua:2: unexpected symbol near '='"),
        ("error { code = 7 }", "{ code = 7 }\n  at r.lua:1"),
        ("error()", "an error was raised without a message\n  at r.lua:1"),
        ("error(setmetatable({}, { __tostring = error }))", "an error was raised with a table\n  at r.lua:1"),
        ("error('a\\27[2Jb', 0)", "a?[2Jb\n  at r.lua:1"),
        ("pritn(1)", "r.lua:1: unknown global 'pritn' (did you mean 'print'?)"),
        ("local reward = 1\nprint(rewrad)", "r.lua:2: unknown global 'rewrad' (did you mean 'reward'?)"),
        (
            "local total = 0\ntotl = 1",
            "r.lua:2: assignment to unknown global 'totl' (did you mean 'total'?); declare it with 'local'",
        ),
        (
            "local function parse()\n  require('qhost.json').read('no.json')\nend\nparse()",
            "can't read no.json: No such file or directory\n  at r.lua:2, in parse\n  at r.lua:4",
        ),
        ("\x1bLJ", "r.lua is not Lua source in UTF-8"),
    ],
)
def test_errors(recipe, source, message):
    assert outcome(recipe(source)) == (1, f"qhost: {message}\n")


@pytest.mark.parametrize(
    "source",
    [
        "local function f() return 1 + f() end f()",
        "local function f() return (('x'):gsub('x', f)) end f()",
        "local t = setmetatable({}, { __index = function(t, k) return t[k + 1] + 1 end }) print(t[1])",
    ],
)
def test_stack_overflow(recipe, source):
    result = recipe(source)
    assert result.returncode == 1
    assert "stack overflow" in result.stderr and result.stderr.count("\n") <= 3


def test_missing_recipe(run_qhost):
    assert outcome(run_qhost("no.lua")) == (1, "qhost: can't read no.lua: No such file or directory\n")
    assert outcome(run_qhost(".")) == (1, "qhost: can't read .: Is a directory\n")


def test_recipe_from_windows_with_an_interpreter_line(recipe):
    assert recipe("\ufeffprint(1)\r\nprint(2)\r\n").stdout == "1\n2\n"
    assert recipe("#!/usr/bin/env qhost\nprint(1)").stdout == "1\n"


def test_recipe_requires_its_neighbours(run_qhost, tmp_path):
    folder = tmp_path / "lr=1?;"
    (folder / "parts").mkdir(parents=True)
    (folder / "parts/reward.lua").write_text("return 7")
    (folder / "r.lua").write_text("print((require 'parts.reward'))")
    assert run_qhost("lr=1?;/r.lua").stdout == "7\n"


def start(qhost, code):
    process = subprocess.Popen([qhost, "-e", code], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert process.stdout.readline() == "ready\n"
    return process


def test_broken_pipe_ends_quietly(qhost):
    with start(qhost, "while true do print 'ready' end") as process:
        process.stdout.close()
        assert process.wait(timeout=30) == -signal.SIGPIPE
        assert process.stderr.read() == ""


def test_lost_output_is_an_error(qhost):
    with open("/dev/full", "w") as full:
        result = subprocess.run([qhost, "-e", "print(1)"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert outcome(result) == (1, "qhost: can't write to standard output\n")


@pytest.mark.parametrize("loop", ["while true do end", "while true do pcall(os.date) end"])
def test_ctrl_c(qhost, loop):
    with start(qhost, f"print 'ready' {loop}") as process:
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=30) == -signal.SIGINT
        assert process.stderr.read() == "qhost: interrupted\n"


def test_a_checkpoint_may_have_more_shards_than_the_soft_limit_on_open_files(qhost, tmp_path):
    shutil.copytree(ROOT / "tests/cases/qwen3/model", tmp_path, dirs_exist_ok=True)
    index = tmp_path / "model.safetensors.index.json"
    shards = json.loads(index.read_text())["weight_map"]
    for number in range(40):
        name = f"{number}.rotary_emb.inv_freq"  # which a load ignores
        header = json.dumps({name: {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}}).encode()
        (tmp_path / name).write_bytes(len(header).to_bytes(8, "little") + header)
        shards[name] = name
    index.write_text(json.dumps({"weight_map": shards}))

    command = """ulimit -Sn 30; exec "$0" --device cpu -e 'require("qhost").load "."'"""
    result = subprocess.run(["sh", "-c", command, qhost], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
