"""Child processes that end with their parent, so that none is left holding the GPU."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

PR_SET_PDEATHSIG = 1


def die_with_parent(number: int = signal.SIGKILL) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, number)


def exit_with_parent() -> None:
    """Ends this process by an exception, which runs its `finally` clauses. So do SIGTERM and SIGHUP."""
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    die_with_parent(signal.SIGTERM)


@contextmanager
def child(command: list[Any]) -> Iterator[subprocess.Popen[bytes]]:
    """Its output goes to stderr. On the way out, it is killed with all that it has started."""
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        start_new_session=True,
        preexec_fn=die_with_parent,
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
