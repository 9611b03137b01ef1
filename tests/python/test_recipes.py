"""The recipes, run as a user runs them, on the built-in model."""

import json
import math
import subprocess
import time
from pathlib import Path

import pytest

RECIPES = Path(__file__).resolve().parents[2] / "recipes"
METRICS = ["step", "loss", "grad_norm", "tokens_per_s"]
RL_METRICS = [*METRICS, "reward_mean", "reward_std", "zero_variance_groups", "entropy", "logp_gap"]
SHORT = {
    "sft": ["rank=4", "held_out=8"],
    "grpo_dapo": ["rank=4", "warm_steps=5", "groups=2", "group_size=4"],
    "grpo_text": ["rank=4", "data=questions.jsonl", "max_tokens=16", "held_out=2", "temperature=0.6"],
}


@pytest.fixture
def command(qhost, tmp_path):
    lines = [json.dumps({"prompt": f"Say {n % 10}", "answer": n % 10}) for n in range(20)]
    (tmp_path / "questions.jsonl").write_text("\n".join(lines))
    return lambda recipe, *settings: [qhost, "--device", "cpu", RECIPES / f"{recipe}.lua", *settings]


@pytest.fixture
def train(command, tmp_path):
    def run(recipe, *settings, status=0):
        done = subprocess.run(command(recipe, *settings), cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done

    return run


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def outcome(folder):
    """All that a run leaves, but for its timings."""
    steps = [
        {**step, "seconds": 0, "tokens_per_s": 0, "phase_seconds": 0, "memory_gib": 0, "tokens_per_decode": 0}
        for step in metrics(folder)
    ]
    return steps, summary(folder), (folder / "adapter/adapter_model.safetensors").read_bytes()


def test_speculation_changes_nothing_but_the_steps(train, tmp_path):
    for speculate in ("false", "siblings"):
        train("grpo_text", *SHORT["grpo_text"], "steps=2", f"speculate={speculate}", f"out=run_{speculate}")
    assert outcome(tmp_path / "run_siblings") == outcome(tmp_path / "run_false")
    assert {step["tokens_per_decode"] for step in metrics(tmp_path / "run_false")} == {1}
    assert max(step["tokens_per_decode"] for step in metrics(tmp_path / "run_siblings")) > 1


@pytest.mark.parametrize("recipe", SHORT)
def test_a_killed_run_resumes_to_the_same_result(recipe, command, train, tmp_path):
    settings = [*SHORT[recipe], "save_every=2"]
    train(recipe, *settings, "steps=8", "out=unbroken")
    for step in metrics(tmp_path / "unbroken"):
        assert all(math.isfinite(step[name]) for name in (METRICS if recipe == "sft" else RL_METRICS))
        assert step.get("logp_gap", 0) < 1e-4
    assert any(step["grad_norm"] > 0 for step in metrics(tmp_path / "unbroken"))

    log = tmp_path / "killed/metrics.jsonl"
    with subprocess.Popen(command(recipe, *settings, "steps=6", "out=killed"), cwd=tmp_path) as process:
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") >= 3):
            time.sleep(0.001)
        process.kill()
    assert "resuming" in train(recipe, *settings, "steps=6", "out=killed").stderr
    for _ in range(2):  # more steps go on, and the same command again changes nothing
        train(recipe, *settings, "steps=8", "out=killed")
        assert outcome(tmp_path / "killed") == outcome(tmp_path / "unbroken")
    assert (tmp_path / "killed/recipe.lua").read_text() == (RECIPES / f"{recipe}.lua").read_text()
    assert "rank=4, not 8" in train(recipe, *settings[1:], "rank=8", "out=killed", status=1).stderr


def test_schedules_come_from_the_command_line(train, tmp_path):
    schedules = ["lr=0.004", "lr_scale=linear:from=1,to=0.5", "entropy_bonus=linear:from=0.1"]
    train("grpo_dapo", *SHORT["grpo_dapo"], *schedules, "steps=3", "out=run")
    steps = metrics(tmp_path / "run")
    assert [step["lr"] for step in steps] == pytest.approx([0.004, 0.003, 0.002])
    assert [step["terms"]["entropy"] / step["entropy"] for step in steps] == pytest.approx([-0.1, -0.05, 0])


def test_a_run_without_signal_says_so_and_is_still_measured(train, tmp_path):
    done = train("grpo_dapo", "rank=4", "warm_steps=0", "group_size=1", "steps=1", "out=run")
    (step,) = metrics(tmp_path / "run")
    assert "ran dry" in done.stderr
    assert (step["zero_variance_groups"], step["grad_norm"]) == (1, 0)


def test_grpo_text_asks_for_data(train):
    assert "data=" in train("grpo_text", status=1).stderr


def test_sft_learns_the_demonstrations(train, tmp_path):
    train("sft")
    result = summary(tmp_path / "runs/sft")
    assert result["after"]["loss"] < result["before"]["loss"] / 2


def test_shuffled_rewards_teach_nothing(train, tmp_path):
    train("grpo_dapo", "shuffle_rewards=true")
    result = summary(tmp_path / "runs/grpo_dapo")
    assert result["after"]["flag_rate"] < result["before"]["flag_rate"] + 0.2


def test_the_default_run_learns_the_game(train, tmp_path):
    assert "flag_rate" in train("grpo_dapo").stdout
    result = summary(tmp_path / "runs/grpo_dapo")
    assert result["after"]["flag_rate"] >= max(0.85, result["before"]["flag_rate"] + 0.4)
    assert not any("warnings" in step for step in metrics(tmp_path / "runs/grpo_dapo"))


def test_precision_parity_gathers_its_parts(train, tmp_path):
    settings = ["data=questions.jsonl", "steps=2", "seeds=2", "out=parity"]
    train("precision_parity", *settings, "part=2")
    assert sorted(path.name for path in (tmp_path / "parity").iterdir()) == ["grpo-nvfp4-1", "sft-nvfp4-1"]
    done = train("precision_parity", *settings)
    assert "trial parity/sft-nvfp4-2" in done.stderr and "trial parity/sft-nvfp4-1" not in done.stderr

    (a, b), (c, d) = (
        [summary(tmp_path / f"parity/sft-{base}-{seed}")["after"]["loss"] for seed in (1, 2)]
        for base in ("bf16", "nvfp4")
    )
    spread = math.hypot(a - b, c - d) / 2
    expected = [(a + b) / 2, (c + d) / 2, (c + d - a - b) / 2, abs(c - a - d + b) / 2, spread]
    (row,) = [line for line in done.stdout.splitlines() if line.startswith("SFT loss after")]
    assert [float(word) for word in row.split()[3:]] == pytest.approx(expected, abs=1e-4)
    assert "NVFP4" in (tmp_path / "parity/precision_parity.svg").read_text()


def test_precision_parity_refuses_a_quantized_model(train):
    done = train("precision_parity", "model=builtin:glm-mini", "steps=0", "seeds=1", status=1)
    assert "quantized already" in done.stderr
