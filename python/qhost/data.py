"""Writes Parquet, Arrow and hub data sets as JSONL, a batch at a time, for lua/qhost/data/foreign.lua."""

from __future__ import annotations

import json
import math
import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

from qhost.worker import Refusal

Row = dict[str, Any]
BATCH_ROWS = 256
unpacked: list[Any] = []  # unlinked files, which stay open for qhost to open too


def plain(value: Any, column: str, binary: set[str]) -> Any:
    if isinstance(value, dict):
        return {key: plain(item, column, binary) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item, column, binary) for item in value]
    if isinstance(value, bytes):
        binary.add(column)
        return None
    return None if isinstance(value, float) and not math.isfinite(value) else value  # pandas' missing value


def unpack(rows: Iterable[Row], notes: list[str]) -> Row:
    """Writes the rows as JSONL to an unlinked file, and returns its path. Dates and decimals become text."""
    file = tempfile.TemporaryFile("w", encoding="utf-8", errors="replace")  # noqa: SIM115
    unpacked.append(file)
    binary: set[str] = set()
    for row in rows:
        record = {column: plain(value, column, binary) for column, value in row.items()}
        file.write(json.dumps(record, ensure_ascii=False, default=str) + "\n")
    file.flush()
    notes += [f"the binary data in '{column}' is left out" for column in sorted(binary)]
    return {"path": f"/proc/{os.getpid()}/fd/{file.fileno()}", "notes": notes}


def rows_in(batches: Iterable[Any]) -> Iterator[Row]:
    for batch in batches:
        for start in range(0, len(batch), BATCH_ROWS):
            yield from batch.slice(start, BATCH_ROWS).to_pylist()


def parquet(path: str) -> Row:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
    return unpack(rows_in(file.iter_batches(BATCH_ROWS)), [])


def arrow_file(path: str) -> Row:
    import pyarrow

    file = pyarrow.ipc.open_file(pyarrow.memory_map(path))
    return unpack(rows_in(map(file.get_batch, range(file.num_record_batches))), [])


def arrow_stream(path: str) -> Row:
    import pyarrow

    return unpack(rows_in(pyarrow.ipc.open_stream(pyarrow.memory_map(path))), [])


def choose(name: str, words: list[str]) -> tuple[str | None, str | None]:
    """The config and the split. Without a config that is named or the default, it is the first."""
    import datasets

    if len(words) > 2:
        raise Refusal("expected NAME, NAME:SPLIT, NAME:CONFIG or NAME:CONFIG:SPLIT")
    if len(words) == 2:
        return words[0], words[1]
    configs = datasets.get_dataset_config_names(name)
    if words and words[0] in configs:
        return words[0], None
    # Offline, every data set seems to have only "default", and None then finds the config that is cached.
    config = None if len(configs) == 1 else datasets.get_dataset_default_config_name(name) or configs[0]
    return config, words[0] if words else None


def data_set(name: str, words: list[str]) -> Row:
    """A data set of the hub, or a folder of one. `words` are those that follow its name, between colons."""
    import datasets

    if any(os.path.exists(f"{name}/{mark}") for mark in ("state.json", "dataset_dict.json")):
        found, split = datasets.load_from_disk(name), ":".join(words)
    else:
        config, chosen = choose(name, words)
        found, split = datasets.load_dataset(name, config, split=chosen), chosen or ""
        words = []
    if isinstance(found, dict):
        split = split or ("train" if len(found) > 1 else next(iter(found)))
        if split not in found:
            raise Refusal(f"it has no split '{split}'; add one of :{', :'.join(found)}")
        found = found[split]
    elif words:
        raise Refusal(f"it has no splits, so leave out :{split}")
    taken = ":".join(word for word in (name, found.config_name, split) if word)
    return unpack(
        rows_in(found.with_format("arrow").iter(BATCH_ROWS)), [f"reading {len(found)} records of {taken}"]
    )


def reasoning_gym(task: str, words: list[str]) -> Row:
    """`words` may give the count, and then the first seed."""
    from qhost.environments import gym_problem

    if len(words) > 2 or not all(word.isdigit() for word in words):
        raise Refusal("expected reasoning-gym:TASK, and perhaps :COUNT and :FIRST_SEED")
    count, first = int(words[0]) if words else 2000, int(words[1]) if words[1:] else 0
    entries = ((seed, gym_problem(task, {}, seed)[1]) for seed in range(first, first + count))
    rows = (
        {"question": entry["question"], "answer": entry["answer"], "gym_task": task, "gym_seed": seed}
        for seed, entry in entries
    )
    return unpack(rows, [])
