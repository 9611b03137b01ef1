"""Log-probs and gradients under replayed routes, against transformers with the same routes."""

import subprocess
import sys

import pytest
from conftest import ROOT
from test_sharding import needs_mpi


@pytest.mark.parametrize(
    "flags",
    [
        "--device cpu",
        "--device cpu --split",
        "--device cuda --split",
        pytest.param("--ranks 4 --parallel tp=2,ep=4 --split", marks=needs_mpi),
        pytest.param("--ranks 2 --parallel tp=2", marks=needs_mpi),
    ],
)
def test_agrees_with_transformers(qhost, request, flags):
    if "cuda" in flags:
        request.getfixturevalue("gpu")
    check = [sys.executable, ROOT / "tools/reference/check_case.py", ROOT / "tests/replay_case"]
    result = subprocess.run([*check, "--qhost", qhost, *flags.split()], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
