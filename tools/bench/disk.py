"""Saving and loading, beside plain writers and readers of the same disk, on CPU ranks.

    python3 tools/bench/disk.py FOLDER [--ranks 8] [--rank 256] [--model FOLDER]

Saving is timed until it is durable. Loading is timed from a cold page cache, and needs a model's folder.
"""

import argparse
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BLOCK = 1 << 22
SAVE = """
local clock = require("qhost.native.system").clock
local policy = q.load(model):lora { rank = rank }
policy:step { lr = 0 }
print "ready"
for line in io.lines() do
  local began = clock()
  policy:save_state(line)
  print(clock() - began)
end
"""
LOAD = """
local clock = require("qhost.native.system").clock
local small = q.load "builtin:glm-mini" -- which opens the device and joins the ranks
local began = clock()
q.load(model)
print(clock() - began)
"""


def timed(work: Callable[[Path], None], paths: list[Path]) -> float:
    began = time.monotonic()
    with ThreadPoolExecutor(len(paths)) as pool:
        list(pool.map(work, paths))
    return time.monotonic() - began


def write_plainly(paths: list[Path], size: int) -> float:
    block = os.urandom(BLOCK)

    def write(path: Path) -> None:
        with path.open("wb", buffering=0) as file:
            for start in range(0, size, BLOCK):
                file.write(memoryview(block)[: size - start])
            os.fsync(file.fileno())

    return timed(write, paths)


def read(path: Path) -> None:
    block = bytearray(BLOCK)
    with path.open("rb", buffering=0) as file:
        while file.readinto(block):
            pass


def evict(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def empty(folder: Path) -> None:
    for path in folder.iterdir():
        path.unlink()
    os.sync()


def socket_bytes(pid: int) -> int:
    """What has passed through the process's TCP connections."""
    table = subprocess.check_output(["ss", "-HOtinp"], text=True)
    own = "\n".join(line for line in table.splitlines() if f"pid={pid}," in line)
    return sum(map(int, re.findall(r"bytes_(?:sent|received):(\d+)", own)))


def report(name: str, size: int, pairs: list[tuple[float, float]]) -> None:
    own, plain = (size / 1e9 / statistics.median(seconds) for seconds in zip(*pairs, strict=True))
    ratios = ", ".join(f"{theirs / ours:.0%}" for ours, theirs in pairs)
    print(f"{name} {size / 1e9:.2f} GB: {own:.2f} GB/s, and plainly {plain:.2f} GB/s; by round {ratios}")


def measure_saving(command: list[str], folder: Path, ranks: int, rounds: int) -> None:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdin and job.stdout and job.stdout.readline() == "ready\n"
        pairs, before = [], socket_bytes(job.pid)
        for _ in range(rounds):
            print(folder / "state", file=job.stdin, flush=True)
            seconds = float(job.stdout.readline())
            size = sum(path.stat().st_size for path in (folder / "state").iterdir())
            empty(folder / "state")  # so that each side follows the other's deletion
            paths = [folder / f"state/plain{rank}" for rank in range(ranks)]
            pairs.append((seconds, write_plainly(paths, size // ranks)))
            empty(folder / "state")
        report("saving", size, pairs)
        print(f"rank 0's sockets carried {(socket_bytes(job.pid) - before) / rounds / 1e3:.0f} kB a save")


def measure_loading(command: list[str], model: Path, rounds: int) -> None:
    paths, pairs = sorted(model.glob("*.safetensors")), []
    for _ in range(rounds):
        evict(paths)
        seconds = float(subprocess.check_output(command, text=True))
        evict(paths)
        pairs.append((seconds, timed(read, paths)))
    report("loading", sum(path.stat().st_size for path in paths), pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="on the disk to measure")
    parser.add_argument("--qhost", default=os.environ.get("QHOST", "build/qhost"))
    parser.add_argument("--model", default="builtin:glm-mini")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--rank", type=int, default=4096, help="the adapter's, or 0 to time only loading")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    command = [given.qhost, "--device", given.device, "--ranks", str(given.ranks), "-e"]
    values = f"local model, rank = [[{given.model}]], {given.rank} "
    if given.rank:
        with tempfile.TemporaryDirectory(dir=given.folder) as folder:
            measure_saving([*command, values + SAVE], Path(folder), given.ranks, given.rounds)
    if Path(given.model).is_dir():
        measure_loading([*command, values + LOAD], Path(given.model), given.rounds)


if __name__ == "__main__":
    main()
