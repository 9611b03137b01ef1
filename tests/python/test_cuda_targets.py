"""Which targets the build chooses, on machines and with toolkits that CI doesn't have."""

import shutil
import subprocess

import pytest
from conftest import ROOT

SCRIPT = f"""
cmake_minimum_required(VERSION 3.22)
include("{ROOT}/cmake/cuda_targets.cmake")
choose_cuda_targets(targets)
"""


@pytest.fixture
def choose(tmp_path):
    def run(wanted, cards=None, toolkit="13.0.88"):
        if cards is not None:
            tool = tmp_path / "nvidia-smi"
            tool.write_text(f"#!/bin/sh\nprintf '%s\\n' {cards}\n")
            tool.chmod(0o755)
        script = tmp_path / "choose.cmake"
        script.write_text(SCRIPT)
        command = [shutil.which("cmake"), f"-DCMAKE_CUDA_COMPILER_VERSION={toolkit}", "-P", script]
        variables = {"PATH": str(tmp_path), "QHOST_CUDA_TARGETS": wanted}
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("wanted", "cards", "targets"),
    [
        ("", None, "80 90a 100 120"),
        ("120,80", None, "80 120"),
        ("native", None, "90a"),
        ("native", "9.0 9.0", "90a"),
        ("native", "12.1 8.9 10.3", "80 100 120"),
        ("native", "11.0", "80"),
    ],
)
def test_targets(choose, wanted, cards, targets):
    assert f"CUDA targets: {targets} (" in choose(wanted, cards).stdout


def test_an_old_toolkit_says_what_it_leaves_out(choose):
    result = choose("all", toolkit="12.5.40")
    assert "CUDA targets: 80 90a (" in result.stdout
    assert "sm_100 needs CUDA 12.8" in result.stderr and "sm_120 needs CUDA 12.8" in result.stderr


def test_an_unknown_target_is_named(choose):
    result = choose("90")
    assert result.returncode != 0 and "QHOST_CUDA_TARGETS has '90'" in result.stderr
