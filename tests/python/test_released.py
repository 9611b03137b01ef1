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


def assert_same_adapter(run, recorded):
    header, values = adapter(run / "adapter/adapter_model.safetensors")
    recorded_header, recorded_values = adapter(recorded / "adapter_model.safetensors")
    assert header == recorded_header
    # Another compiler may round a master to the next bf16.
    assert values == pytest.approx(recorded_values, rel=2**-7, abs=1e-7)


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

    assert_same_adapter(tmp_path / "run", recorded)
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
    if recorded.name != "grpo_text":  # which drew its questions at random, and now goes by epochs
        assert_same_adapter(tmp_path / "run", recorded)
        assert summary["after"] == pytest.approx(recorded_summary["after"], rel=1e-4)


def test_a_file_that_was_read_whole_keeps_its_order_and_split(run_qhost, tmp_path):
    """Today's recipe streams 9 MiB, and a stream deals with over-long examples in another way."""
    with open(tmp_path / "data.jsonl", "w") as file:
        for n in range(36):
            record = {
                "prompt": f"Say {n}" + " now" * 20 * (n % 3 == 0),
                "completion": n,
                "notes": "x" * 2**18,
            }
            print(json.dumps(record), file=file)

    def train(recipes, out, steps):
        settings = f"data=data.jsonl max_length=30 rank=1 batch_size=2 steps={steps} out={out}"
        done = run_qhost("--device", "cpu", recipes / "sft.lua", *settings.split())
        assert done.returncode == 0, done.stderr
        return [
            (tmp_path / out / name).read_bytes()
            for name in ("adapter/adapter_model.safetensors", "summary.json")
        ]

    released, todays = RELEASED / "format2/recipes", RELEASED.parents[1] / "recipes"
    unbroken = train(released, "unbroken", 3)
    train(released, "run", 1)
    train(todays, "run", 2)
    assert train(todays, "run", 3) == unbroken != train(todays, "new", 3)


@pytest.mark.parametrize("recipe, chat", [("sft", "true"), ("sft", "false"), ("dpo", "true")])
def test_a_run_that_began_without_system_prompts_keeps_its_split(run_qhost, tmp_path, recipe, chat):
    """Format 2's release read these records as if they had no `system`, so that none was over max_length."""

    def train(out, steps, system=None, reply="a"):
        with open(tmp_path / "data.jsonl", "w") as file:
            for n in range(12):
                record = {"prompt": f"Say {n}", "completion": reply, "chosen": "a", "rejected": "b"}
                print(json.dumps({**record, "system": system and system * (n % 3)}), file=file)
        settings = f"data=data.jsonl chat={chat} max_length=45 rank=1 held_out=3 steps={steps} out={out}"
        done = run_qhost("--device", "cpu", RELEASED.parents[1] / f"recipes/{recipe}.lua", *settings.split())
        assert done.returncode == 0, done.stderr
        return json.loads((tmp_path / out / "summary.json").read_text())["after"], done.stderr

    unbroken, _ = train("unbroken", 3)
    train("run", 1)
    (tmp_path / "run/run.json").write_text(json.dumps({"format": "qhost.run", "recipe": f"{recipe}.lua"}))
    train("run", 2, "Be brief. " * 2)
    resumed, said = train("run", 3, "Be brief. " * 2)
    assert resumed == unbroken and "began without the records' system prompts" in said
    assert "left out" not in said and "another way" not in said
    assert "4 of 12 examples have over max_length" in train("new", 1, "Be brief. " * 2)[1]
    if (recipe, chat) == ("sft", "true"):
        parts = [{"role": "assistant", "content": [{"type": "text", "text": "a"}]}]
        assert "a list or an object in another way" in train("run", 4, reply=parts)[1]
        assert "another way" not in train("unbroken", 4, reply=parts)[1]
        for name in "checkpoints", "adapter":
            shutil.rmtree(tmp_path / "run" / name)
        for steps in 1, 2:  # it starts over, and then resumes
            assert "4 of 12 examples have over max_length" in train("run", steps, "Be brief. " * 2)[1]


def test_a_script_that_names_its_older_run_after_encoding_is_warned(run_qhost, tmp_path):
    shutil.copytree(RELEASED / "format2/sft/run", tmp_path / "run")
    (tmp_path / "sft.lua").write_text("""
        local q = require "qhost"
        local model = q.load "builtin:glm-mini"
        q.data.sequences(model.tokenizer, { { system = "Be brief.", prompt = "Say 1", completion = "1" } })
        q.run(model:lora { rank = 1, targets = "down_proj" }, { out = "run" })""")
    done = run_qhost("--device", "cpu", "sft.lua")
    assert done.returncode == 0 and "system prompts in another way" in done.stderr, done.stderr


def test_streaming_a_run_of_format_1_is_warned_of(run_qhost, tmp_path):
    shutil.copy(RELEASED / "format1/questions.jsonl", tmp_path)
    shutil.copytree(RELEASED / "format1/grpo_text/run", tmp_path / "run")
    recipe, *settings = (RELEASED / "format1/grpo_text/arguments").read_text().split()
    command = ["--device", "cpu", RELEASED.parents[1] / recipe, *settings, "out=run", "steps=3"]
    assert "read its data whole" in run_qhost(*command, "stream_mib=0").stderr
    done = run_qhost(*command, "stream_mib=inf", "steps=4")
    assert done.returncode == 0 and "read its data whole" not in done.stderr


def test_the_full_size_recipe_keeps_a_released_runs_lengths(run_qhost, tmp_path):
    (tmp_path / "run/checkpoints").mkdir(parents=True)
    (tmp_path / "run/config.json").write_text('{"max_tokens": 1536}')

    def kept(*settings):
        said = run_qhost(RELEASED.parents[1] / "recipes/glm52_744b.lua", *settings).stderr
        return set(said.partition("earlier defaults: ")[2].split("\n")[0].split())

    assert kept("out=run") >= {"max_tokens=1536", "overlong=0", "minibatches=1"}
    assert kept("out=run") - kept("out=run", "overlong=0.5") == {"overlong=0"}
    assert not kept("out=new")


def test_a_released_experiments_results_stand(run_qhost, tmp_path):
    """Its trials now name their recipe as ../NAME, and more of its settings."""
    shutil.copytree(RELEASED / "format2/recipes", tmp_path / "recipes")
    (tmp_path / "recipes/experiments").mkdir()

    def is_run(folder, recipe, more=""):
        trial = f"require('qhost').trial('{recipe}', {{ out = 'run', rank = 1, held_out = 1, {more} }})"
        (tmp_path / folder / "experiment.lua").write_text(trial)
        done = run_qhost("--device", "cpu", f"{folder}/experiment.lua")
        assert done.returncode == 0, done.stderr
        return "trial run" in done.stderr

    assert is_run("recipes", "sft.lua", "steps = 1")
    assert not is_run("recipes/experiments", "../sft.lua", "steps = 1, lr = 3e-4, minibatches = 1")
    assert is_run("recipes/experiments", "../sft.lua", "steps = 2")


def test_todays_checkpoints_are_laid_out_as_their_formats_record(run_qhost, tmp_path):
    """Another layout needs another number, or earlier releases would misread it rather than refuse it."""

    def layout(run):
        folder = max(run.glob("checkpoints/*"))
        summed = [line.split()[1] for line in (folder / "SHA256SUMS").read_text().splitlines()]
        names = sorted(path.name for path in folder.iterdir())
        return json.loads((folder / "run.json").read_text())["version"], names, summed

    sft = RELEASED.parents[1] / "recipes/sft.lua"
    assert run_qhost("--device", "cpu", sft, "steps=1", "rank=1", "held_out=1", "out=run").returncode == 0
    todays = layout(tmp_path / "run")
    assert todays == layout(RELEASED / f"format{todays[0]}/sft/run")
