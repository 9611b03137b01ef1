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
prctl = ctypes.CDLL(None).prctl
running: set[subprocess.Popen[bytes]] = set()


def kill_group(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def exit_with_parent() -> None:
    """Kills the children of every thread, and exits by an exception. So do SIGINT, SIGTERM and SIGHUP."""

    def end(number: int, _: object) -> None:
        for process in list(running):
            kill_group(process)
        sys.exit(128 + number)

    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, end)
    prctl(PR_SET_PDEATHSIG, signal.SIGTERM)


@contextmanager
def child(command: list[Any], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """On the way out, it is killed with all that it has started. By default its output goes to stderr."""
    options.setdefault("stdout", sys.stderr)
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
        **options,
    ) as process:
        running.add(process)
        try:
            yield process
        finally:
            kill_group(process)
            running.remove(process)
