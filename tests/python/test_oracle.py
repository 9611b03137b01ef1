"""Log-probs, entropies, samples and gradients against what transformers computed for tests/cases."""

import subprocess
import sys

import pytest
from conftest import ROOT


@pytest.mark.parametrize("flags", [[], ["--split"]], ids=["whole", "split"])
@pytest.mark.parametrize("case", sorted(path.name for path in (ROOT / "tests/cases").iterdir()))
@pytest.mark.parametrize(("device", "kernels"), [("cpu", "auto"), ("cuda", "auto"), ("cuda", "portable")])
def test_agrees_with_transformers(qhost, request, monkeypatch, device, kernels, case, flags):
    monkeypatch.setenv("QHOST_KERNELS", kernels)
    folder = ROOT / "tests/cases" / case
    if device == "cuda":
        request.getfixturevalue("gpu")
    check = [
        sys.executable,
        ROOT / "tools/reference/check_case.py",
        folder,
        "--qhost",
        qhost,
        "--device",
        device,
        *flags,
    ]
    result = subprocess.run(check, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
