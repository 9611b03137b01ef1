"""Log-probs, entropies, samples and gradients against what transformers computed for tests/cases."""

import subprocess
import sys

import pytest
from conftest import ROOT


@pytest.mark.parametrize("flags", [[], ["--split"]], ids=["whole", "split"])
@pytest.mark.parametrize("case", sorted(path.name for path in (ROOT / "tests/cases").iterdir()))
@pytest.mark.parametrize(("device", "kernels"), [("cpu", "auto"), ("cuda", "auto"), ("cuda", "portable")])
def test_agrees_with_transformers(qhost, run_qhost, monkeypatch, device, kernels, case, flags):
    monkeypatch.setenv("QHOST_KERNELS", kernels)
    folder = ROOT / "tests/cases" / case
    probe = run_qhost("--device", device, "-e", 'require("qhost").load "builtin:glm-mini"')
    if "can't use the device cuda" in probe.stderr:
        pytest.skip(probe.stderr.strip())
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
