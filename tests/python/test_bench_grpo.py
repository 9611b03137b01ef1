"""tools/bench grpo keeps its figures and leaves no process, however it ends. TRL's side needs torch."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def command(qhost, tmp_path):
    records = [{"question": f"What is {i} + 1?", "answer": f"#### {i + 1}"} for i in range(8)]
    (tmp_path / "train.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    model = f"--model builtin:glm-mini --device cpu --build {qhost.parent} --data {tmp_path}/train.jsonl"
    sizes = "--rank 2 --groups 1 --group_size 2 --max_tokens 2 --minibatches 1 --micro_batch 2"
    return [sys.executable, ROOT / "tools/bench", "grpo", *model.split(), *sizes.split()]


def processes_that_name(folder):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [path.parent.name] if str(folder).encode() in path.read_bytes() else []
        except OSError:
            continue
    return found


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_run_has_printed_its_steps_and_leaves_no_process(command, tmp_path, number):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [*command, "--steps", "100000", "--limit", "60"], stdout=subprocess.PIPE, text=True, env=environment
    ) as bench:
        assert any(line.startswith("qhost, step 2: ") for line in bench.stdout)
        assert len(processes_that_name(tmp_path)) >= 3
        bench.send_signal(number)
        deadline = time.monotonic() + 20
        while processes_that_name(tmp_path) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert processes_that_name(tmp_path) == []


def test_sizes_that_trl_would_change_are_refused_at_once(command):
    done = subprocess.run([*command, "--micro_batch", "3"], capture_output=True, text=True)
    assert done.returncode == 2 and "a multiple of --minibatches times --micro_batch" in done.stderr
