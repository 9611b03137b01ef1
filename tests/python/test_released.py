"""What earlier releases wrote still opens, and their recipes still give the same results.

tools/record_release.sh made each folder of tests/released with that release's binary. Never edit one.
"""

import json
import shutil
from array import array
from pathlib import Path

import pytest

RELEASED = Path(__file__).resolve().parents[1] / "released"
RUNS = sorted(path.parent for path in RELEASED.glob("*/*/arguments"))


def adapter(path):
    """The header and the values of a bf16 file."""
    raw = path.read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    words = array("I", (half << 16 for half in array("H", raw[start:])))
    return json.loads(raw[8:start]), list(array("f", words.tobytes()))


@pytest.mark.parametrize("resumed", [True, False], ids=["resumed", "afresh"])
@pytest.mark.parametrize("recorded", RUNS, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_released_recipe_ends_as_it_did(run_qhost, tmp_path, recorded, resumed):
    shutil.copytree(recorded.parent / "recipes", tmp_path / "recipes")
    shutil.copy(recorded.parent / "questions.jsonl", tmp_path)
    if resumed:
        shutil.copytree(recorded / "run", tmp_path / "run")
    done = run_qhost("--device", "cpu", *(recorded / "arguments").read_text().split(), "out=run")
    assert done.returncode == 0, done.stderr
    assert ("resuming run after step 3" in done.stderr) == resumed

    header, values = adapter(tmp_path / "run/adapter/adapter_model.safetensors")
    recorded_header, recorded_values = adapter(recorded / "adapter_model.safetensors")
    assert header == recorded_header
    # Another compiler may round a master to the next bf16.
    assert values == pytest.approx(recorded_values, rel=2**-7, abs=1e-7)
    summary, recorded_summary = (
        json.loads((folder / "summary.json").read_text()) for folder in (tmp_path / "run", recorded)
    )
    for moment in "before", "after":
        for name, value in recorded_summary[moment].items():
            assert summary[moment][name] == pytest.approx(value, rel=1e-4)
    lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("recorded", RUNS, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_released_run_resumes_under_todays_recipe(run_qhost, tmp_path, recorded):
    shutil.copy(recorded.parent / "questions.jsonl", tmp_path)
    shutil.copytree(recorded / "run", tmp_path / "run")
    recipe, *settings = (recorded / "arguments").read_text().split()
    done = run_qhost("--device", "cpu", RELEASED.parents[1] / recipe, *settings, "out=run")
    assert done.returncode == 0 and "resuming run after step 3" in done.stderr, done.stderr
    summary, recorded_summary = (
        json.loads((folder / "summary.json").read_text()) for folder in (tmp_path / "run", recorded)
    )
    assert summary["steps"] == 6 and summary["before"] == recorded_summary["before"]
    assert summary["after"].keys() >= summary["before"].keys()
    if recorded.name == "sft":  # whose algorithm is the same
        assert summary["after"]["loss"] == pytest.approx(recorded_summary["after"]["loss"], rel=1e-4)
