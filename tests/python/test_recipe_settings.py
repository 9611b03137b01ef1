"""Every setting of every stock recipe changes what its run leaves, or this file says why it can't here."""

import functools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from conftest import ROOT

TEXT = "data=a.jsonl held_out=2 groups=2 group_size=3 max_tokens=3"
GAME = "warm_steps=1 warm_batch_size=2 groups=2 group_size=3"
SMALL = {
    "sft": "data=a.jsonl held_out=2 batch_size=2",
    "dpo": "data=a.jsonl held_out=2 batch_size=2",
    "grpo_text": f"{TEXT} reward=parity.lua eval_samples=1",
    "agent": f"{TEXT} reward=parity.lua",
    "distill": f"{TEXT} teacher_adapter=adapter",
    "algorithms": "groups=2 group_size=3 max_tokens=3 minibatches=2",
    "single_prompt": "plan=4 group_size=3",
    "grpo_dapo": GAME,
    "mario": f"{GAME} rom=runner.nes max_turns=3 evaluation_episodes=1 random_start=0",
}
EVERYWHERE = "model=small rank=1 steps=2 lr=0.2"
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1"}

# Another value for each setting. Before a "|" stands what both runs need, for it to matter.
CHANGES = """\
adam_beta2=0.5
algorithm=gspo
alpha=3
batch_size=3
beta=1
chat=false
clip_high=0
minibatches=3 | clip_low=0
columns=prompt=other
data=b.jsonl
level=3 group_size=2 plan=1 | dynamic_sampling=true
entropy_bonus=1
steps=3 | epochs=0.2
held_out=false | eval_data=b.jsonl
eval_every=1
eval_samples=2
evaluation_episodes=3
from=adapter
group_size=4
groups=3
held_out=3
kl_coef=1
kl_coef=1 | kl_estimator=k1
level=2
levels=1
lr=0.01
lr_scale=0.5
max_length=24
group_size=2 steps=4 | max_rounds=1
max_tokens=2
max_turns=2
minibatches=3
model=other
moments=bf16
out=elsewhere
max_tokens=40 | overlong=1
plan=5
preview=1
quantize=nvfp4
random_start=9
rank=2
reward=exact
save_every=1
seed=2
shared_outer=true
shuffle_rewards=true
steps=1
system=Hi
targets=down_proj
teacher=other
teacher_adapter=other_adapter
teacher=small | teacher_quantize=nvfp4
temperature=0.5
template_variables=greeting=Hi
top_p=0.5
warm_batch_size=3
warm_lr=0.1
warm_steps=2
weight_decay=1"""
CHANGE_OF = {line.split("| ")[-1].split("=")[0]: line for line in CHANGES.splitlines()}
OWN_CHANGES = {
    ("mario", "max_rounds"): "max_turns=1 groups=6 group_size=2 | max_rounds=1",
    ("mario", "clip_low"): "minibatches=8 | clip_low=0",
    ("algorithms", "epochs"): "epochs=2",
    ("algorithms", "data"): "data=a.jsonl",
}

# These leave the adapter as it was, and must change something else.
BESIDE_TRAINING = {"eval_every", "eval_samples", "evaluation_episodes", "save_every"}
CANT = {
    "importance": "its weights are 1 while the sampler is the trainer; tests/lua/ holds them to a reference",
    "on_warning": "it waits for a collapse; tests/lua/monitor_test.lua brings one about",
    "stream_mib": "it matters to a file of megabytes; test_released.py has one",
    "core": "there is one core here",
    "rom": "there is one cartridge here",
    "patience": "the test cartridge's runner doesn't stand still",
    "tools": "a random model calls none; test_agents.py has one that does",
    ("agent", "max_turns"): "likewise",
}


MAKE_MODELS = """
for seed, folder in ipairs { "small", "other" } do
  require("qhost.files").make_folder(folder)
  q.json.write(folder .. "/config.json", {
    model_type = "qwen3_moe", eos_token_id = require("qhost.tokenizer").write_byte_level(folder).stop_ids,
    vocab_size = 272, hidden_size = 16, intermediate_size = 16, moe_intermediate_size = 16, num_hidden_layers = 1,
    num_attention_heads = 1, num_key_value_heads = 1, head_dim = 16, num_experts = 2, num_experts_per_tok = 1,
  })
  require("qhost.model.declare")(folder):export(seed, {}, folder, 2 ^ 30)
  local config = q.json.read(folder .. "/tokenizer_config.json")
  config.chat_template = "{{ greeting }}" .. config.chat_template
  q.json.write(folder .. "/tokenizer_config.json", config)

  local policy = q.load("small"):lora { rank = 1, seed = 10 + seed }
  policy:backward({ { tokens = { 1, 2, 3 } } }, function(t) return -t.logp:sum() end)
  policy:step { lr = 0.5 }
  policy:save(seed == 1 and "adapter" or "other_adapter")
end"""


@pytest.fixture(scope="module")
def workshop(qhost, tmp_path_factory):
    folder = tmp_path_factory.mktemp("settings")
    subprocess.run([qhost, "--device", "cpu", "-e", MAKE_MODELS], cwd=folder, check=True)
    for name, verb in ("a", "Say"), ("b", "Tell"):
        with open(folder / f"{name}.jsonl", "w") as file:
            for n in range(8):
                prompt = f"{verb} {n}" + ", please, and be quick" * (n % 2)
                replies = {"answer": n, "completion": str(n), "chosen": str(n), "rejected": "no"}
                print(json.dumps({"prompt": prompt, "other": f"What is {n}?", **replies}), file=file)
    (folder / "parity.lua").write_text("return function(sample) return sample.tokens[#sample.tokens] % 2 end")
    return folder


def settings_of(qhost, recipe):
    listing = subprocess.check_output([qhost, ROOT / f"recipes/{recipe}.lua", "--help"], text=True)
    return re.findall(r"^  (\w+)=", listing.split("their defaults:")[1].split("Every recipe")[0], re.M)


def leavings(qhost, workshop, recipe, settings, *more):
    """The adapter, and the rest of what can be seen of the run."""
    folder = workshop / "run"
    for earlier in folder, workshop / "elsewhere":
        shutil.rmtree(earlier, ignore_errors=True)
    command = [qhost, "--device", "cpu", ROOT / f"recipes/{recipe}.lua", "out=run", *settings.split(), *more]
    done = subprocess.run(command, cwd=workshop, env=ONE_THREAD, capture_output=True, text=True)
    assert done.returncode == 0, f"{settings}: {done.stderr}"
    if not folder.exists():
        return None, None
    evaluated = (folder / "metrics.jsonl").read_text().count('"eval":')
    rest = (folder / "summary.json").read_text(), evaluated, max(folder.glob("checkpoints/*"))
    return (folder / "adapter/adapter_model.safetensors").read_bytes(), rest


@pytest.mark.parametrize("recipe", SMALL)
def test_each_setting_changes_the_result(qhost, workshop, recipe):
    if recipe == "mario":
        if not (shutil.which("cc65") and list(Path("/usr/lib").glob("*/libretro/nestopia_libretro.so"))):
            pytest.skip("needs cc65 and libretro-nestopia")
        subprocess.run([ROOT / "tests/nes/build.sh", workshop / "runner.nes"], check=True)
    run = functools.cache(
        lambda more: leavings(qhost, workshop, recipe, f"{EVERYWHERE} {SMALL[recipe]} {more}")
    )
    idle = []
    for name in settings_of(qhost, recipe):
        if name not in CANT and (recipe, name) not in CANT:
            needs, _, change = (OWN_CHANGES.get((recipe, name)) or CHANGE_OF[name]).rpartition("| ")
            (adapter, rest), (changed_adapter, changed_rest) = run(needs), run(needs + change)
            if name in BESIDE_TRAINING:
                assert adapter == changed_adapter or recipe == "mario", name
            if rest == changed_rest if name in BESIDE_TRAINING else adapter == changed_adapter:
                idle.append(name)
    assert not idle


@pytest.mark.parametrize("recipe", ["glm52_744b", "gsm8k"])
def test_a_full_size_recipe_is_grpo_text_with_other_defaults(qhost, workshop, recipe):
    assert set(settings_of(qhost, recipe)) - {"keep_checkpoints"} == set(settings_of(qhost, "grpo_text"))
    settings = f"{EVERYWHERE} {SMALL['grpo_text']}"
    own = leavings(qhost, workshop, recipe, settings)
    config = json.loads((workshop / "run/config.json").read_text())
    assert config["adam_beta2"] < 0.999

    copy = [qhost, "--device", "cpu", "run/recipe.lua", "out=run", *settings.split(), "steps=3"]
    assert "resuming" in subprocess.run(copy, cwd=workshop, capture_output=True, text=True).stderr
    spelt_out = " ".join(f"{key}={value}" for key, value in config.items() if key != "system")
    system = ["system=" + config["system"]] if config["system"] else []
    assert leavings(qhost, workshop, "grpo_text", spelt_out, *system) == own


@pytest.mark.parametrize(
    ("recipe", "setting", "message"),
    [
        ("sft", "columns=prompt=x", "columns= needs data="),
        ("dpo", "columns=prompt=x", "columns= needs data="),
        ("grpo_text", "kl_coef=-1", "kl_coef must be at least 0"),
    ],
)
def test_a_setting_that_can_do_no_good_is_refused(run_qhost, recipe, setting, message):
    assert message in run_qhost(ROOT / f"recipes/{recipe}.lua", setting).stderr


def test_no_stock_recipe_is_left_out():
    """Those in experiments/ only hand their settings on to these."""
    assert {path.stem for path in ROOT.glob("recipes/*.lua")} == {*SMALL, "glm52_744b", "gsm8k"}
