"""The bridge to Python from outside. A test skips unless QHOST_PYTHON has the package that it is about."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PYTHON = os.environ.get("QHOST_PYTHON", sys.executable)


def python(code, folder, env=None):
    result = subprocess.run([PYTHON, "-c", code], cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def needs(package):
    if python(f"import importlib.util as u; print(u.find_spec('{package}'))", ROOT) == "None\n":
        pytest.skip(f"QHOST_PYTHON has no {package}")


@pytest.fixture
def env(tmp_path):
    """Everything that the packages write stays in the test's folder, and nothing leaves the machine."""
    return os.environ | {
        "QHOST_PYTHON": PYTHON,
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_OFFLINE": "1",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CACHE_DIR": str(tmp_path),
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }


@pytest.fixture
def lua(run_qhost, env):
    """Runs a script, and gives the value that it returns."""

    def run(code):
        script = f'local q = require "qhost"; print(require("qhost.json").encode((function() {code} end)()))'
        result = run_qhost("-e", script, env=env)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


@pytest.fixture
def scores(lua):
    def run(setting, records, texts):
        return lua(f"""
            local questions = q.data.questions(q.load("builtin:glm-mini").tokenizer, q.data.read "{records}")
            local groups, rewards = {{}}, {{}}
            for i, text in ipairs(require("qhost.json").decode [==[{json.dumps(texts)}]==]) do
              groups[i] = {{ {{ text = text }} }}
            end
            for i, group in ipairs(q.reward.new(q.reward.terms "{setting}"):score(groups, questions)) do
              rewards[i] = group[1].reward
            end
            return rewards""")

    return run


def write_questions(folder, answers):
    lines = [json.dumps({"question": f"{i}?", "answer": answer}) for i, answer in enumerate(answers)]
    (folder / "data.jsonl").write_text("\n".join(lines))


def is_running(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def test_a_stuck_worker_and_its_children_end_with_a_killed_qhost(qhost, tmp_path, env):
    (tmp_path / "stuck.py").write_text(
        "import os, subprocess\n"
        "def f():\n"
        "    print(os.getpid(), subprocess.Popen(['sleep', '600']).pid)\n"
        "    sum(range(10 ** 11))\n"  # it holds the interpreter's lock
    )
    script = 'require("qhost").python.func("stuck.py:f")()'
    with subprocess.Popen([qhost, "-e", script], cwd=tmp_path, env=env, stderr=subprocess.PIPE) as job:
        children = job.stderr.readline().decode().split()
        assert len(children) == 2 and all(map(is_running, children))
        job.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 20
    while any(map(is_running, children)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


LOOP = """
local q = require "qhost"
local cfg = q.config { out = "run", steps = 2, reward = "answer" }
local reward = q.reward.new(q.reward.terms(cfg.reward))
local run = q.run(q.load("builtin:glm-mini"):lora { rank = 2 }, cfg)
for step in run:steps(cfg.steps) do
  local groups = reward:score({ { { text = "2" } } }, { { answer = step } })
  run:log { paid = groups[1][1].reward, nested = { step = step } }
end
run:finish { done = 1 }
"""


def test_a_reward_that_raises_loses_no_step_and_a_logger_stops_none(run_qhost, tmp_path, env):
    (tmp_path / "loop.lua").write_text(LOOP)
    grader = "def f(completions, trainer_state, log_metric):\n    log_metric('seen', 5)\n    return [%s]\n"
    (tmp_path / "r.py").write_text(grader % "1 / (2 - trainer_state.global_step)")
    (tmp_path / "wandb.py").write_text("raise OSError('no route')")
    result = run_qhost("loop.lua", "steps=4", "reward=r.py:f", "report_to=wandb", env=env)
    assert result.returncode == 1 and 'r.py", line 3, in f' in result.stderr, result.stderr
    assert result.stderr.count("W&B may be out of date: OSError: no route") == 1
    (tmp_path / "r.py").write_text(grader % "trainer_state.max_steps")
    assert run_qhost("loop.lua", "steps=4", "reward=r.py:f", env=env).returncode == 0
    metrics = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [(m["paid"], m["reward_metrics"]["seen"]) for m in metrics] == [(0.5, 5), (1, 5), (4, 5), (4, 5)]


def test_math_verify(scores, tmp_path):
    needs("math_verify")
    cases = [
        ("\\frac{\\sqrt{2}}{2}", "So \\boxed{\\frac{1}{\\sqrt{2}}}", 1),
        ("Four have 4*250=<<4*250=1000>>1000.\n#### 1,000", "It is 1000.", 1),
        ("$(x+1)^2$", "\\boxed{x^2+2x+1}", 1),
        ("3", "<think>\\boxed{3}</think>\\boxed{4}", 0),
        ("3", "<think>\\boxed{3}", 0),
    ]
    write_questions(tmp_path, [case[0] for case in cases])
    assert scores("math_verify", "data.jsonl", [case[1] for case in cases]) == [case[2] for case in cases]


def test_trls_own_functions(scores, tmp_path):
    needs("trl")
    write_questions(tmp_path, ["$\\frac{1}{3}$", "$2$"])
    texts = ["<think>\nHm.\n</think>\n\\boxed{\\frac{1}{3}}", "\\boxed{3}"]
    assert scores("trl.rewards:accuracy_reward,trl.rewards:think_format_reward*0.5", "data.jsonl", texts) == [
        1.5,
        0,
    ]


VERL_ROWS = [
    {
        "data_source": "sums",
        "prompt": [{"role": "user", "content": f"{i} + 1?"}],
        "reward_model": {"style": "rule", "ground_truth": str(i + 1)},
        "extra_info": {"index": 2**60 + i},
    }
    for i in range(600)
]


def test_parquet_and_arrow_in_verls_shape(lua, scores, tmp_path):
    needs("pyarrow")
    (tmp_path / "rows.json").write_text(json.dumps(VERL_ROWS))
    python(
        "import json, pyarrow as a, pyarrow.parquet as p\n"
        "t = a.Table.from_pylist(json.load(open('rows.json')))\n"
        "p.write_table(t, 'a.parquet', row_group_size=400); p.write_table(t[:2], 'two.parquet')\n"
        "for name, new in ('b', a.ipc.new_file), ('c', a.ipc.new_stream):\n"
        "    with new(name, t.schema) as w: w.write_table(t)",
        tmp_path,
    )
    assert lua('return q.data.read "a.parquet,b,c"') == 3 * VERL_ROWS
    assert lua('return q.data.open("a.parquet", { stream = true })[500]') == VERL_ROWS[499]
    (tmp_path / "r.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    return (solution_str == ground_truth) * (extra_info['index'] - 2 ** 60 + 2)"
    )
    assert scores("r.py:compute_score", "two.parquet", ["2", "2"]) == [0, 3]


def test_configs_and_splits_of_a_data_set(lua, run_qhost, tmp_path, env):
    needs("datasets")
    card = "---\nconfigs:\n"
    (tmp_path / "sums").mkdir()
    for config in ("main", "hard"):
        card += f"- config_name: {config}\n  data_files:\n"
        for split in ("train", "test"):
            card += f"  - split: {split}\n    path: {config}-{split}.jsonl\n"
            (tmp_path / f"sums/{config}-{split}.jsonl").write_text(json.dumps({"q": f"{config} {split}"}))
    (tmp_path / "sums/README.md").write_text(card + "---\n")
    python("import datasets as d; d.load_dataset('sums', 'hard').save_to_disk('saved')", tmp_path, env)
    records = lua('return q.data.read "sums,sums:test,sums:hard,sums:hard:test,saved:test"')
    assert [record["q"] for record in records] == ["main train", "main test", "hard train"] + 2 * [
        "hard test"
    ]
    assert (
        "can't read nobody/nothing"
        in run_qhost("-e", 'require("qhost").data.read "nobody/nothing"', env=env).stderr
    )


def test_reasoning_gym(lua, scores):
    needs("reasoning_gym")
    records = lua('return q.data.read "reasoning-gym:leg_counting:2:5"')
    texts = [f"<answer>{records[0]['answer']}</answer>", "none"]
    assert scores("reasoning_gym", "reasoning-gym:leg_counting:2:5", texts) == [1, 0]
    played = lua(f"""
        local game = q.env.reasoning_gym "leg_counting"(6)
        return {{ game:observe(), game:step "{records[1]["answer"]}" }}""")
    assert played == [records[1]["question"], 1, True]


def test_openenv(lua):
    needs("openenv")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [PYTHON, ROOT / "tests/fixtures/openenv_server.py", str(listener.fileno())]
        server = subprocess.Popen(command, pass_fds=[listener.fileno()])
        try:
            seen = lua(f"""
                local make = q.env.openenv "http://127.0.0.1:{listener.getsockname()[1]}"
                local seen = {{}}
                for _ = 1, 5 do -- more sessions in all than the server takes at once
                  local a, b = make(13), make(14)
                  seen = {{ a:observe(), {{ a:step "4" }}, a:observe(), {{ b:step "4" }}, {{ a:step "x" }}, a:observe() }}
                  a:close(); b:close()
                end
                return seen""")
        finally:
            server.kill()
            server.wait()
    assert seen[:5] == ["game 13", [0, False], "no", [1, True], [0, False]] and "VALIDATION_ERROR" in seen[5]


def run_and_extend(run_qhost, tmp_path, env, service):
    (tmp_path / "loop.lua").write_text(LOOP)
    for steps in (2, 3):
        result = run_qhost("loop.lua", f"steps={steps}", f"report_to={service}", env=env)
        assert result.returncode == 0 and "out of date" not in result.stderr, result.stderr


def test_mlflow_continues_a_resumed_run(run_qhost, tmp_path, env):
    needs("mlflow")
    run_and_extend(run_qhost, tmp_path, env, "mlflow")
    found = python(
        "import mlflow; c = mlflow.MlflowClient()\n"
        "[run] = c.search_runs([c.get_experiment_by_name('qhost').experiment_id])\n"
        "paid = sorted((m.step, m.value) for m in c.get_metric_history(run.info.run_id, 'paid'))\n"
        "print(paid, run.info.status, run.data.params['reward'], run.data.metrics['nested/step'])",
        tmp_path,
        env,
    )
    assert found == "[(1, 0.0), (2, 1.0), (3, 0.0)] FINISHED answer 3.0\n"


def test_wandb_continues_a_resumed_run(run_qhost, tmp_path, env):
    needs("wandb")
    run_and_extend(run_qhost, tmp_path, env, "wandb")
    logs = sorted((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"))
    assert [log.stem for log in logs] == 2 * ["run-" + (tmp_path / "run/wandb_run_id").read_text()]
    assert b"nested/step" in logs[1].read_bytes()


def test_an_integer_beyond_2_to_the_53_is_named_once_each_way(run_qhost, env):
    code = """
    local power = require("qhost").python.func "builtins:pow"
    print(type(power(2, 53)), type(power(0.5, 0.1)), power(1e300, 0))
    io.stderr:write "so far, so good\\n"
    print(power(3, 35), power(3, 36), power(2 ^ 60, 0), power(2 ^ 61, 0))
    """
    result = run_qhost("-e", code, env=env)
    assert result.stdout.split() == ["number", "number", "1", str(3**35), str(3**36), "1", "1"]
    quiet, returned, given = result.stderr.splitlines()
    assert quiet == "so far, so good"
    assert f"builtins:pow returned the integer {3**35}" in returned and "arrives as text" in returned
    assert f"builtins:pow is given {2**60}, which is beyond 2^53" in given
