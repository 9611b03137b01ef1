"""The recipes agent.lua and distill.lua, and tools in Python."""

import json
import os
import shutil
import signal
import sys

import pytest
from conftest import ROOT
from scripted_model import write_scripted_model
from served import serving

ENV = {**os.environ, "QHOST_PYTHON": sys.executable}


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def evaluations(folder):
    summary = json.loads((folder / "summary.json").read_text())
    return summary["before"], summary["after"]


TOOLS = '''
import os, random, threading, time
from typing import Literal, Optional

def look(key: str, depth: Optional[int] = None, unit: Literal["m", "km"] = "m") -> dict:
    """Looks something up.

    Args:
        key (str): What to find,
            by its name.
        depth: How far.

    Returns:
        The entry.
    """
    if os.path.exists("crash") and os.path.exists("killed/checkpoints/000002"):
        os.kill(os.getppid(), 9)
    time.sleep(random.random() / 50)
    return {"entry": {"a": 7}[key]}

everyone = threading.Barrier(128)

def meet():
    everyone.wait(timeout=50)
    return "met"
'''


@pytest.fixture
def tools(tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)


def test_a_python_function_is_a_tool(run_qhost, tools):
    turn = call("look", key="a") + call("look", key="b") + call("look", key="a", unit="mile")
    code = f"""
    local q = require "qhost"
    local model = q.load "builtin:glm-mini"
    local episode = q.agent(model, {{ tools = {{ "tools.py:look" }} }}):replay("?", {{ [[{turn}]], "7" }})
    print(model.tokenizer:decode(episode.tokens):match "\\n(.-)\\n")
    print(q.json.encode(episode.messages))
    """
    result = run_qhost("-e", code, env=ENV)
    schema, messages = map(json.loads, result.stdout.splitlines())
    properties = {
        "key": {"type": "string", "description": "What to find, by its name."},
        "depth": {"anyOf": [{"type": "integer"}, {"type": "null"}], "description": "How far."},
        "unit": {"type": "string", "enum": ["m", "km"]},
    }
    parameters = {"type": "object", "properties": properties, "required": ["key"]}
    assert schema == {"name": "look", "description": "Looks something up.", "parameters": parameters}
    assert [message["content"] for message in messages[1:4]] == [
        '{"entry":7}',
        "Error: KeyError: 'b'",
        """Error: the argument 'unit' must be one of ["m","km"]""",
    ]
    assert "Traceback" in result.stderr


@pytest.mark.parametrize(
    ("body", "seen"),
    [
        ("raise ValueError('no such city\\n  try: Oslo')", "Error: ValueError: no such city\n  try: Oslo"),
        ("time.sleep(600)", "Error: it gave no answer in 1 s"),
        (
            "os.abort()",
            "Error: its Python process ended by signal 6 (Aborted)\nFatal Python error: Aborted",
        ),
        ("return -float('inf')", "-inf"),
    ],
)
def test_the_model_sees_what_went_wrong_and_no_path(run_qhost, tmp_path, body, seen):
    (tmp_path / "tool.py").write_text(f"import os, time\ndef f():\n    {body}\n")
    code = f"""
    local q = require "qhost"
    local tools = {{ q.python.func("tool.py:f", {{ timeout = {1 if "sleep" in body else 60} }}) }}
    local episode = q.agent(q.load "builtin:glm-mini", {{ tools = tools }}):replay("?", {{ [[{call("f")}]], "." }})
    io.write(episode.messages[2].content)
    """
    assert run_qhost("-e", code, env=ENV).stdout == seen


def test_the_tools_of_128_episodes_run_at_once(qhost, run_qhost, tmp_path, tools):
    script = {"<|assistant|>": [call("meet")], "!": [call("meet")], call("meet"): ["<|end|>"]}
    write_scripted_model(qhost, tmp_path / "model", script)
    code = """
    local q = require "qhost"
    local agent = q.agent(q.load "model", { tools = { "tools.py:meet" }, max_turns = 3 })
    for _, episode in ipairs(agent:play({ "?" }, { n = 128, temperature = 0 })[1]) do
      print(episode.tool_calls, episode.tool_failures)
    end
    """
    assert run_qhost("-e", code, env=ENV).stdout == "2\t0\n" * 128


def test_an_agent_samples_from_a_server(qhost, run_qhost, tmp_path):
    sum_call = call("calculator", expression="2 * (3 + 4)")
    script = {"<|assistant|>": [sum_call], "!": ["14."], sum_call: ["<|end|>"], "14.": ["<|end|>"]}
    model = write_scripted_model(qhost, tmp_path / "model", script)
    with serving(qhost, model=model) as server:
        settings = f"model={model} rollout={server.url} steps=1 groups=2 group_size=2 held_out=1 out=run"
        result = run_qhost(ROOT / "recipes/agent.lua", *settings.split())
    assert result.returncode == 0, result.stderr
    (step,) = metrics(tmp_path / "run")
    assert (step["tool_calls"], step["tool_failure_rate"], step["logp_gap"]) == (1, 0, 0)
    assert "<|tool|>14<|assistant|>" in (tmp_path / "run/samples.jsonl").read_text()


def test_an_agent_learns_and_a_killed_run_ends_with_the_same_bytes(qhost, run_qhost, tmp_path, tools):
    calls = [call("look", key="a"), call("look", key="b"), "<tool_call>{</tool_call>"]
    answers = ["It is 6.", "It is 7.", "It is 8."]
    script = {"<|assistant|>": calls, "!": answers, **{piece: ["<|end|>"] for piece in calls + answers}}
    write_scripted_model(qhost, tmp_path / "model", script)
    (tmp_path / "data.jsonl").write_text("".join(f'{{"prompt": "{i}?", "answer": 7}}\n' for i in range(20)))
    settings = "model=model data=data.jsonl tools=tools.py:look groups=2 steps=8 save_every=2 lr=3e-3"
    command = [ROOT / "recipes/agent.lua", *settings.split()]

    result = run_qhost(*command, "out=whole", env=ENV)
    assert result.returncode == 0, result.stderr
    steps = metrics(tmp_path / "whole")
    assert [step["logp_gap"] for step in steps] == [0] * 8
    assert all(step["tool_calls"] == 1 and 0 < step["tool_failure_rate"] < 1 for step in steps[:2])
    assert steps[0]["reward_mean"] < 0.5 < 0.8 < steps[-1]["reward_mean"]
    assert evaluations(tmp_path / "whole")[1]["greedy"] == 1
    assert "<|tool|>Error: " in (tmp_path / "whole/samples.jsonl").read_text()

    (tmp_path / "crash").touch()
    assert run_qhost(*command, "out=killed", env=ENV).returncode == -signal.SIGKILL
    (tmp_path / "crash").unlink()
    assert "resuming killed after step 2" in run_qhost(*command, "out=killed", env=ENV).stderr
    adapters = [tmp_path / out / "adapter/adapter_model.safetensors" for out in ("whole", "killed")]
    assert adapters[0].read_bytes() == adapters[1].read_bytes()


def test_an_agent_reads_named_columns_and_reports_pass_at_k(qhost, run_qhost, tmp_path):
    answers = ["It is 6.", "It is 7."]
    write_scripted_model(
        qhost, tmp_path / "model", {"<|assistant|>": answers} | {a: ["<|end|>"] for a in answers}
    )
    (tmp_path / "data.csv").write_text("Ask,Sum\n" + "".join(f"{i}?,7\n" for i in range(8)))
    settings = "model=model data=data.csv columns=prompt=Ask,answer=Sum held_out=4 groups=1 steps=1 out=run"
    result = run_qhost(ROOT / "recipes/agent.lua", *settings.split(), "eval_samples=16")
    assert result.returncode == 0, result.stderr
    before, _ = evaluations(tmp_path / "run")
    assert before["pass@16"] == 1 and 0.2 < before["reward_mean"] < 0.8


@pytest.mark.parametrize("x", [2**53 + 1, 10**18, -(2**80)])  # a double holds the last two exactly
@pytest.mark.parametrize("result", ["x", "{'x': [x]}", "repr(x)"])
def test_a_python_tool_gets_and_gives_large_integers_whole(run_qhost, tmp_path, x, result):
    (tmp_path / "tool.py").write_text(f"def f(x: int):\n    return {result}\n")
    code = f"""
    local q = require "qhost"
    local agent = q.agent(q.load "builtin:glm-mini", {{ tools = {{ "tool.py:f" }} }})
    io.write(agent:replay("?", {{ [[{call("f", x=x)}]], "." }}).messages[2].content)
    """
    shown = run_qhost("-e", code, env=ENV)
    assert shown.stdout == (f'{{"x":[{x}]}}' if "{" in result else str(x))
    assert "gets a float" not in shown.stderr


def test_a_student_nears_its_teacher(qhost, run_qhost, tmp_path):
    pieces = ["yes", "no"]
    endings = {piece: ["<|end|>"] for piece in pieces}
    write_scripted_model(qhost, tmp_path / "student", {"<|assistant|>": pieces, **endings})
    write_scripted_model(qhost, tmp_path / "teacher", {"<|assistant|>": pieces[1:], **endings})
    (tmp_path / "data.jsonl").write_text("".join(f'{{"prompt": "{i}?"}}\n' for i in range(200)))
    command = [ROOT / "recipes/distill.lua", "model=student", "data=data.jsonl", "steps=12", "lr=1e-3"]
    for out, teacher in (("first", "teacher=teacher"), ("second", "teacher_adapter=first/adapter")):
        result = run_qhost(*command, teacher, f"out={out}")
        assert result.returncode == 0, result.stderr
        before, after = evaluations(tmp_path / out)
        assert after["kl"] < before["kl"] / 4

    shutil.copytree(ROOT / "tests/cases/llama/model", tmp_path / "other")
    assert "other has another vocabulary than student" in run_qhost(*command, "teacher=other").stderr
