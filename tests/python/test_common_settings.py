"""The settings that every recipe takes without declaring them."""

import pytest
from conftest import ROOT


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
