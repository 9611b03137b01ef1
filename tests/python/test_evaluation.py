"""Evaluation as a run goes, the best checkpoint, epochs, `qhost eval` and `qhost chat`."""

import json
import shutil

import pytest
from conftest import ROOT
from scripted_run import read_lines, write_recipe

GRPO = [ROOT / "recipes/grpo_text.lua", "data=q.jsonl", "rank=2", "groups=2", "group_size=4", "max_tokens=3"]
PARITY = "return function(sample) return sample.tokens[#sample.tokens] % 2 end"
BF16 = "builtin:glm-mini-bf16"


@pytest.fixture
def succeed(run_qhost, tmp_path):
    for name, numbers in ("q.jsonl", range(7)), ("held.jsonl", range(10, 16)):
        lines = [json.dumps({"prompt": f"Say {n}", "answer": n, "completion": str(n)}) for n in numbers]
        (tmp_path / name).write_text("\n".join(lines))
    (tmp_path / "parity.lua").write_text(PARITY)

    def run(*arguments, input=""):
        done = run_qhost("--device", "cpu", *arguments, input=input)
        assert done.returncode == 0, done.stderr
        return done

    return run


def read(path):
    return json.loads(path.read_text())


def test_evaluations_are_logged_shown_and_leave_training_alone(succeed, tmp_path):
    common = [*GRPO, "reward=parity.lua", "eval_data=held.jsonl", "steps=4", "lr=0.1", "system=Hi"]
    succeed(*common, "eval_every=2", "out=a")
    succeed(*common, "eval_every=0", "out=b")
    weights = "adapter/adapter_model.safetensors"
    assert (tmp_path / "a" / weights).read_bytes() == (tmp_path / "b" / weights).read_bytes()
    steps, after = read_lines(tmp_path / "a/metrics.jsonl"), read(tmp_path / "a/summary.json")["after"]
    assert [step["step"] for step in steps if "eval" in step] == [2, 4]
    assert steps[-1]["eval"] == after == read(tmp_path / "b/summary.json")["after"]
    assert 0 < after["reward_mean"] < after["pass@4"] <= 1
    assert any(step["clip_fraction"] > 0 for step in steps) and all(step["logp_gap"] == 0 for step in steps)

    page = (tmp_path / "a/report.html").read_text()
    assert (
        page.index("Held-out greedy")
        < page.index('data-metric="eval/"')
        < page.index('data-metric="entropy"')
    )
    assert 'data-metric="completion_tokens"' in page and 'class="reference"' in page
    sample = read_lines(tmp_path / "a/samples.jsonl")[0]
    assert sample["prompt"].endswith(f"Say {sample['reference']}<|assistant|>")
    assert all(each["terms"] == {"parity": each["reward"]} for each in sample["completions"])

    asked = ["data=held.jsonl", "reward=parity.lua", "max_tokens=3", "samples=4", "completions=c.jsonl"]
    done = succeed("eval", "builtin:glm-mini", "adapter=a/adapter", "--json", *asked)
    assert 'system="Hi", as in' in done.stderr
    assert after.items() <= json.loads(done.stdout).items()
    written = read_lines(tmp_path / "c.jsonl")
    assert [each["reference"] for each in written] == [str(n) for n in range(10, 16)]
    assert sum(each["reward"] for each in written) / 6 == after["greedy"]


def test_chat_keeps_the_conversation(succeed):
    def replies(typed):
        return succeed("chat", "builtin:glm-mini", "temperature=0", "max_tokens=6", input=typed).stdout

    first, second = replies("one\n"), replies("two\r\n")
    assert replies("one\n/new\n\ntwo\n") == first + second
    together = replies("one\ntwo\n")
    assert together.startswith(first) and together != first + second


def test_each_epoch_asks_each_question_once(succeed, tmp_path):
    (tmp_path / "told.lua").write_text("return function(_, question) print(question.answer) return 0 end")
    settings = [*GRPO, "reward=told.lua", "eval_data=held.jsonl", "group_size=1", "eval_every=0"]

    def asked(*more):
        return [int(word) for word in succeed(*settings, *more).stdout.split("\n") if word in set("0123456")]

    both = asked("epochs=2", "max_rounds=1", "out=a")
    assert sorted(both[:7]) == sorted(both[7:]) == list(range(7)) and both[:7] != both[7:]
    assert read_lines(tmp_path / "a/metrics.jsonl")[-1]["epoch"] == 2
    assert asked("epochs=1", "out=b") + asked("epochs=2", "out=b") == both  # with refills, and a resume


SCORES = "run:log { nested = { score = ({ 1, 5, 2, 1, 0, 0 })[step] } }"


@pytest.mark.parametrize("name", ["nested/score", "nested.score"])
def test_the_best_checkpoint_is_kept_and_named(succeed, tmp_path, name):
    write_recipe(tmp_path, SCORES)
    done = succeed("r.lua", f"best_by={name}", "save_every=1", "keep_checkpoints=1")
    assert "the best checkpoint is run/checkpoints/000002, of step 2" in done.stderr
    assert read(tmp_path / "run/best_checkpoint.json")["value"] == 5
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["000002", "000006"]


def test_a_misspelt_metric_costs_no_checkpoint(succeed, tmp_path):
    write_recipe(tmp_path, "run:log { loss = step }")
    done = succeed("r.lua", "best_by=-lsos", "save_every=1", "keep_checkpoints=1")
    assert done.stderr.count("best_by=-lsos: step 1 has no such metric (did you mean 'loss'?)") == 1
    assert len(list((tmp_path / "run/checkpoints").iterdir())) == 6


def test_the_best_evaluation_is_saved_between_scheduled_saves(succeed, tmp_path):
    write_recipe(tmp_path, "at = step", "eval_every = 1", "run:finish()")
    evaluate = "local at = 0 run:evaluate(function() return { loss = math.abs(at - 3) } end)\nfor step"
    (tmp_path / "r.lua").write_text((tmp_path / "r.lua").read_text().replace("for step", evaluate))
    assert "of step 3, with eval/loss 0" in succeed("r.lua", "save_every=5", "keep_checkpoints=1").stderr


def test_the_last_evaluation_competes_when_nothing_else_is_saved(succeed):
    sft = [ROOT / "recipes/sft.lua", "data=q.jsonl", "held_out=2", "rank=2", "lr=0.01", "steps=2"]
    assert "of step 2, with eval/loss" in succeed(*sft, "save_every=0", "eval_every=2").stderr


@pytest.mark.parametrize("length", ["steps=3", "epochs=1"])
@pytest.mark.parametrize("ranking", ["eval_every=2", "save_every=1", "eval_every=0 best_by=-eval/loss"])
def test_the_last_step_competes_though_no_evaluation_is_due(succeed, tmp_path, length, ranking):
    sft = [ROOT / "recipes/sft.lua", "data=q.jsonl", "eval_data=q.jsonl", "rank=2", "batch_size=3"]
    assert "of step 3, with eval/loss" in succeed(*sft, length, *ranking.split(), "out=a").stderr
    assert (
        read(tmp_path / "a/best_checkpoint.json")["value"]
        == read(tmp_path / "a/summary.json")["after"]["loss"]
    )
    assert "eval" not in read_lines(tmp_path / "a/metrics.jsonl")[-1]


@pytest.mark.parametrize("save_every", [0, 3])
def test_a_last_step_that_a_signal_stopped_competes_on_resuming(succeed, run_qhost, tmp_path, save_every):
    (tmp_path / "r.lua").write_text("""
    local q = require "qhost"
    local cfg = q.config { out = "a", eval_every = 2, save_every = 0 }
    local run = q.run(q.load("builtin:glm-mini"):lora { rank = 1 }, cfg)
    local done = run:keep("done", { steps = 0 })
    run:evaluate(function() return { loss = 10 - done.steps } end)
    for step in run:steps(3) do
      done.steps = step
      if step == 3 then io.popen("kill -TERM $PPID"):close() end
    end
    run:finish()
    """)
    recipe = ["r.lua", f"save_every={save_every}"]
    assert "stopped after step 3" in run_qhost("--device", "cpu", *recipe).stderr
    said = succeed(*recipe).stderr
    assert "of step 3, with eval/loss 7" in said
    assert succeed(*recipe).stderr == said  # which names the same checkpoint


def test_eval_and_chat_name_what_they_cant_use(succeed, run_qhost, tmp_path):
    succeed(*GRPO, "held_out=1", "steps=0", "chat=false", "out=a")
    asked, before = ["data=q.jsonl", "max_tokens=1"], (tmp_path / "q.jsonl").read_text()
    for arguments, message in [
        (["builtin:glm-mini", "completions=./q.jsonl"], "would overwrite data="),
        (["builtin:glm-mini", "completions=a"], "is a folder"),
        (["builtin:glm-mini", "temperature=0.5"], "temperature=0.5 has no effect without samples=K"),
        (["a/adapter"], "as in builtin:glm-mini adapter=a/adapter"),
    ]:
        assert message in run_qhost("--device", "cpu", "eval", *arguments, *asked).stderr
    assert (tmp_path / "q.jsonl").read_text() == before
    assert "had chat=false" in succeed("chat", "builtin:glm-mini", "adapter=a/adapter").stderr


def test_an_adapter_brings_its_bases_quantization(succeed, tmp_path):
    sft = [ROOT / "recipes/sft.lua", f"model={BF16}", "data=q.jsonl", "held_out=2", "batch_size=2", "lr=0.01"]
    succeed(*sft, "quantize=nvfp4", "rank=2", "steps=2", "out=first")
    trained = read(tmp_path / "first/summary.json")["after"]["loss"]

    def loss(out, *settings):
        done = succeed(*sft, "steps=0", f"out={out}", *settings)
        return read(tmp_path / out / "summary.json")["before"]["loss"], done.stderr

    followed, said = loss("second", "from=first/adapter", "rank=128")
    assert followed == trained and "rank=128 has no effect" in said
    config = read(tmp_path / "second/config.json")
    assert (config["rank"], config["quantize"]) == (2, "nvfp4")
    unrounded, said = loss("third", "from=first/adapter", "quantize=false")
    assert "this one isn't quantized" in said

    succeed("merge", BF16, "first/adapter", "merged", "--dtype", "f32")
    assert abs(loss("fourth", "model=merged")[0] - trained) < abs(unrounded - trained) / 4
    assert not any(path.is_dir() for path in (tmp_path / "merged").iterdir())

    succeed(*sft, "quantize=nvfp4", "rank=2", "steps=3", "out=first")
    assert "first/adapter has changed" in loss("second", "from=first/adapter")[1]


def test_a_resume_sees_the_first_days_date(succeed, tmp_path):
    shutil.copytree(succeed("-e", 'print(q.load("builtin:glm-mini").folder)').stdout.strip(), tmp_path / "m")
    (tmp_path / "m/chat_template.jinja").write_text('{{ strftime_now("%Y-%m-%d") }}{{ messages[0].content }}')
    settings = [*GRPO, "model=m", "held_out=1", "out=run"]
    succeed(*settings, "steps=1")
    marker = read(tmp_path / "run/run.json")
    assert marker["template_time"] > 1.7e9
    (tmp_path / "run/run.json").write_text(json.dumps(marker | {"template_time": 86400 * 365}))
    succeed(*settings, "steps=2")
    assert read_lines(tmp_path / "run/samples.jsonl")[-1]["prompt"].startswith("1971-01-01Say")


def test_a_recipes_callback_follows_the_run(succeed, run_qhost, tmp_path):
    step = """
      if step == 1 then
        run:add_callback {
          sampled = function(groups) print(#groups[1]) end,
          step_ending = function(metrics) metrics.mine = 2 * metrics.step end,
        }
      end
      local copy = {}
      for name, value in pairs(q.rl.reward_stats { { { reward = step }, { reward = 0 } } }) do copy[name] = value end
      run:log(copy)"""
    write_recipe(tmp_path, step)
    assert succeed("r.lua", "steps=2").stdout.startswith("2\n2\n")
    assert [line["mine"] for line in read_lines(tmp_path / "run/metrics.jsonl")] == [2, 4]
    write_recipe(tmp_path, "run:add_callback { step_endign = print }")
    assert "did you mean 'step_ending'" in run_qhost("r.lua").stderr
