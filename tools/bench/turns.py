"""Peers take minutes to start and seconds to time, so they start together and are then timed in turn.

They share a lock on the file that BENCH_LOCK names, and so can several runs of tools/bench.
"""

import faulthandler
import fcntl
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

FREE_SHARE = 0.95


@contextmanager
def locked(mode: int) -> Iterator[None]:
    with open(os.environ["BENCH_LOCK"], "a") as file:
        fcntl.flock(file, mode)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # a forked worker may keep the file open


@contextmanager
def untimed(limit: float) -> Iterator[None]:
    """Nothing is timed meanwhile, so after `limit` seconds the process prints its stack and exits."""
    with locked(fcntl.LOCK_SH):
        faulthandler.dump_traceback_later(limit, exit=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()


def starting() -> AbstractContextManager[None]:
    return untimed(max(float(os.environ["BENCH_START_BY"]) - time.time(), 1))


@contextmanager
def timed() -> Iterator[None]:
    with locked(fcntl.LOCK_EX):
        yield


def free_share() -> float:
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.free,memory.total", "--format=csv,noheader,nounits"]
    free, total = map(int, subprocess.check_output(query).split(b","))
    return free / total


@contextmanager
def timed_on_empty_gpu() -> Iterator[None]:
    """Lets those that hold memory have their turns first."""
    print("Waiting for an empty GPU.", file=sys.stderr, flush=True)
    while True:
        with timed():
            if free_share() >= FREE_SHARE:
                yield
                return
        time.sleep(0.5)
