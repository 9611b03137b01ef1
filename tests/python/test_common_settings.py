"""The settings that every recipe takes without declaring them."""

import pytest
from conftest import ROOT
from scripted_run import write_recipe


@pytest.fixture
def recipe(run_qhost, tmp_path):
    def run(defaults, *arguments):
        (tmp_path / "r.lua").write_text(f"""
            local cfg = require("qhost").config {{ {defaults} }}
            local common = require "qhost.common_settings"
            print(rawget(cfg, "exact"), common.get "exact", common.get "rollout_retries")""")
        return run_qhost("r.lua", *arguments)

    return run


def test_they_stay_out_of_the_config(recipe):
    assert recipe("steps = 1").stdout.split() == ["nil", "nil", "6"]
    assert recipe("steps = 1", "exact=false", "rollout_retries=2").stdout.split() == ["nil", "false", "2"]


def test_a_recipes_own_key_keeps_its_meaning(recipe):
    assert recipe("exact = 1", "exact=5").stdout.split() == ["5", "nil", "6"]
    listed = recipe("exact = 1", "--help").stdout
    assert listed.count("exact=") == 1 and "rollout_retries=6" in listed


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("exact=yes", "exact must be true or false, got 'yes'"),
        ("rollout_retries=1.5", "rollout_retries must be of type integer, got 1.5"),
        ("rollout_timeout=soon", "rollout_timeout must be a number, got 'soon'"),
        ("rollout_api=tgi", 'rollout_api must be one of qhost, sglang, vllm, got "tgi"'),
        ("rolout=x", "unknown config key 'rolout' (did you mean 'rollout'?)"),
    ],
)
def test_mistakes_are_usage_errors(recipe, argument, message):
    result = recipe("steps = 1", argument)
    assert (result.returncode, result.stderr) == (2, f"qhost: {message}\n")


def test_a_resume_remarks_on_other_activations(run_qhost):
    sft = [ROOT / "recipes/sft.lua", "rank=2", "held_out=4"]
    assert run_qhost(*sft, "steps=1", "activations=nvfp4").returncode == 0
    assert "activations were" not in run_qhost(*sft, "steps=2", "activations=nvfp4").stderr
    assert "were NVFP4 with input_scale=auto, and are unquantized" in run_qhost(*sft, "steps=3").stderr


@pytest.mark.parametrize(
    "source",
    [
        "local model = q.load 'builtin:glm-mini' q.config {}",
        "q.config { activations = false } local model = q.load 'builtin:glm-mini'",
    ],
    ids=["before q.config", "declared"],
)
def test_they_reach_q_load_however_the_recipe_is_ordered(run_qhost, tmp_path, source):
    (tmp_path / "r.lua").write_text(f"local q = require 'qhost' {source} print(model._input_scale)")
    assert run_qhost("r.lua").stdout == "nil\n"
    assert run_qhost("r.lua", "activations=nvfp4").stdout == "auto\n"


def test_a_recipes_own_words_are_not_taken_for_ours(run_qhost):
    code = "q.config { family = 'llama', rollout = 'greedy' } q.load('builtin:glm-mini'):lora { rank = 1 }"
    assert run_qhost("-e", code).returncode == 0


def test_one_that_nothing_reads_is_named(recipe):
    assert (
        recipe("steps = 1", "best_by=loss", "exact=true").stderr
        == "warning: best_by=loss has had no effect\n"
    )


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("learning_rate=1e-5", "unknown config key 'learning_rate' (did you mean 'lr'?)"),
        ("epochs=3", "unknown config key 'epochs'; --help lists the settings"),
        ("n=0", "n must be at least 1, got 0"),
        ("n=1.5", "n must be of type integer, got 1.5"),
        ("vars=thinking", "vars must be JSON, or such as name=value,name=value, got 'thinking'"),
    ],
)
def test_a_declaration_is_enforced(recipe, argument, message):
    declared = """lr = 1, n = require("qhost").setting(8, { type = "integer", min = 1 }),
        vars = require("qhost").setting(false, { type = "table" })"""
    result = recipe(declared, argument)
    assert (result.returncode, result.stderr) == (2, f"qhost: {message}\n")


def test_a_resume_goes_by_the_declaration_and_not_the_name(run_qhost, tmp_path):
    write_recipe(
        tmp_path, "", "alpha = q.setting(1), prompt = q.fixed 'a', note = q.setting('', { resume = 'free' })"
    )
    assert run_qhost("r.lua", "steps=2").returncode == 0
    assert 'holds a run with prompt="a", not "b"' in run_qhost("r.lua", "prompt=b").stderr
    said = run_qhost("r.lua", "alpha=2", "note=hello").stderr
    assert "alpha was 1, and is 2 from here on" in said and "note" not in said
