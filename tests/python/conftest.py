import os
import signal
import subprocess
from pathlib import Path

import pytest
from terminal import Terminal

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def qhost():
    """The binary under test."""
    path = Path(os.environ.get("QHOST", ROOT / "build/qhost")).resolve()
    if not path.is_file():
        pytest.exit(f"{path} is missing: build it, or set QHOST", returncode=1)
    return path


@pytest.fixture(scope="session")
def gpu(qhost):
    """Skips a test where no GPU opens, or fails it if QHOST_REQUIRE_GPU is set."""
    load = f'require("qhost").load "{ROOT}/tests/cases/qwen3/model"'
    probe = subprocess.run([qhost, "--device", "cuda", "-e", load], capture_output=True, text=True)
    if "can't use the device cuda" in probe.stderr:
        (pytest.fail if "QHOST_REQUIRE_GPU" in os.environ else pytest.skip)(probe.stderr.strip())


@pytest.fixture
def run_qhost(qhost, tmp_path):
    """Runs the binary in the test's own folder, and captures its output as text."""

    def run(*arguments, input="", env=None):
        return subprocess.run(
            [qhost, *arguments],
            cwd=tmp_path,
            input=input,
            env=env,
            capture_output=True,
            text=True,
            timeout=120,
        )

    return run


@pytest.fixture(scope="session", autouse=True)
def signals_reach_children():
    """A background job ignores SIGINT and nohup SIGHUP, and so would their children. Handlers aren't inherited."""
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture
def terminal(qhost, tmp_path):
    opened = []

    def start(*arguments, **variables):
        opened.append(Terminal([qhost, *arguments], tmp_path, variables))
        return opened[-1]

    yield start
    for each in opened:
        if each.pid:
            os.kill(each.pid, signal.SIGKILL)
            each.wait()
        os.close(each.descriptor)
