"""qhost doctor."""

import os
import re
import shutil

import pytest


def test_it_describes_the_machine_and_passes(run_qhost):
    result = run_qhost("doctor")
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"^libraries +LuaJIT 2.*libcurl \d", result.stdout, re.M)
    if "GPUs       none" in result.stdout:
        assert re.search(r"^skipped +\d{3} cases", result.stdout, re.M)
    else:
        assert re.search(r"^kernels +(hopper|portable)", result.stdout, re.M)
        assert re.search(r"^ok +attention, \d+ cases", result.stdout, re.M)


@pytest.mark.skipif(not shutil.which("mpirun"), reason="CPU ranks need OpenMPI")
def test_it_checks_the_collectives(run_qhost):
    result = run_qhost("doctor", "--device", "cpu", "--ranks", "3")
    assert "ok         collectives among 3 ranks" in result.stdout, result.stderr
    assert "3 ranks on 1 node, connected by MPI's shared memory" in result.stdout
    rows = re.findall(r"^ +([a-z -]+?) +([\d.]+) us +([\d.]+) GB/s$", result.stdout, re.M)
    assert len(rows) == 5 and rows[-1] == ("plan assumes", "10.0", "370.00")
    assert all(float(microseconds) > 0 for _, microseconds, _ in rows)


def test_a_gpu_that_is_asked_for_must_work(run_qhost):
    result = run_qhost(
        "doctor", "--device", "cuda", "--ranks", "1", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert result.returncode == 1
    assert "can't use the device cuda" in result.stderr
