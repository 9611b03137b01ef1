"""The recipes of the algorithms and the collapse monitor, run as a user runs them."""

import json
import math
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).resolve().parents[2]
SMALL = ["rank=4", "groups=2", "group_size=4"]


@pytest.fixture
def train(run_qhost, tmp_path):
    """Runs a recipe into `out`, and returns its metrics."""

    def run(recipe, *settings, out="run"):
        done = run_qhost("--device", "cpu", ROOT / f"recipes/{recipe}.lua", *settings, f"out={out}")
        assert done.returncode == 0, done.stderr
        return metrics(tmp_path / out)

    return run


def metrics(folder):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [
        json.loads(line)
        | {"seconds": 0, "tokens_per_s": 0, "phase_seconds": 0, "memory_gib": 0, "tokens_per_decode": 0}
        for line in lines
    ]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


@pytest.mark.parametrize("algorithm", ["grpo", "dr_grpo", "rloo", "dapo", "gspo", "cispo"])
def test_each_algorithm_trains(train, algorithm):
    steps = train("algorithms", f"algorithm={algorithm}", "rank=4", "groups=4", "steps=2", "minibatches=2")
    assert all(math.isfinite(step["loss"]) and step["logp_gap"] == 0 for step in steps)
    assert any(step["grad_norm"] > 0 for step in steps)


@pytest.mark.parametrize("estimator", ["k1", "k3"])
def test_all_the_parts_together_resume_to_the_same_result(train, estimator):
    train("algorithms", *SMALL, "steps=2", out="start")
    settings = [
        *("algorithm=gspo", "from=start/adapter", "groups=4", "minibatches=2", "epochs=2", "importance=mask"),
        *("kl_coef=adaptive_kl:target=0.01", f"kl_estimator={estimator}", "lr=piecewise:1=0.004,5=0"),
        "entropy_bonus=target_entropy:target=3",
    ]
    steps = train("algorithms", *settings, "steps=4", out="unbroken")
    train("algorithms", *settings, "steps=2")
    assert train("algorithms", *settings, "steps=4") == steps
    assert steps[0]["kl"] == 0 < steps[1]["kl"] and steps[0]["clip_fraction"] > 0
    assert ("kl" in steps[0]["terms"]) == (estimator == "k3")
    assert [step["lr"] for step in steps] == pytest.approx([0.004, 0.003, 0.002, 0.001])
    assert (
        len({step["kl_coef"] for step in steps}) > 2 and steps[3]["entropy_bonus"] > steps[2]["entropy_bonus"]
    )


def test_dpo_learns_a_preference_from_a_file(train, tmp_path):
    pairs = [json.dumps({"prompt": f"Is {n} fine?", "chosen": "yes", "rejected": "no!!"}) for n in range(20)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(pairs))
    steps = train("dpo", "data=pairs.jsonl", "rank=4", "batch_size=2", "steps=5", "lr=0.01")
    assert steps[0]["loss"] == pytest.approx(math.log(2))
    after = summary(tmp_path / "run")["after"]
    assert after["accuracy"] == 1 and after["loss"] < 0.5
    assert train("dpo", "from=run/adapter", "steps=1", out="more")[0]["margin"] == 0


def test_a_forced_collapse_trips_the_monitor_within_three_steps(train, run_qhost, tmp_path):
    collapse = ["rank=4", "plan=8", "steps=7", "save_every=1", "temperature=stairs:1=1,4=1e-5"]
    steps = train("single_prompt", *collapse, "on_warning=stop")
    assert [step["step"] for step in steps if "warnings" in step] == [5] == [len(steps)]
    assert "the policy repeats itself" in steps[-1]["warnings"][0]["message"]

    done = run_qhost(
        "--device", "cpu", ROOT / "recipes/single_prompt.lua", *collapse, "on_warning=roll_back", "out=back"
    )
    assert done.returncode == 0 and re.search("warning at step 5: .*\nrolled back", done.stderr), done.stderr
    assert [step["lr"] for step in metrics(tmp_path / "back")[4:6]] == [6e-4, 3e-4]


def test_the_collapse_experiment_plots_its_four_arms(run_qhost, tmp_path):
    done = run_qhost(
        "--device", "cpu", ROOT / "recipes/experiments/entropy_collapse.lua", "seeds=1", "steps=2", "out=all"
    )
    assert done.returncode == 0, done.stderr
    words = set(ElementTree.parse(tmp_path / "all/entropy_collapse.svg").getroot().itertext())
    assert {"neither", "bonus", "dynamic sampling", "both"} <= words
    bonuses = [metrics(tmp_path / f"all/{arm}-1")[0]["entropy_bonus"] for arm in ("neither", "both")]
    assert bonuses == [0, 0.1]


def test_a_faulty_schedule_is_refused_before_anything_is_written(run_qhost, tmp_path):
    for setting in "lr=cosin:from=1", "entropy_bonus=cosin:from=1":
        done = run_qhost(ROOT / "recipes/single_prompt.lua", setting, "out=run")
        assert done.returncode in (1, 2) and "did you mean 'cosine'" in done.stderr
    assert not (tmp_path / "run").exists()
