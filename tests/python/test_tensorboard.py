"""The event files, as TensorBoard's own readers see them."""

import signal
import time

import numpy as np
import pytest
from scripted_run import read_lines, write_recipe
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

STEP = """
run:log { loss = cfg.scale / step, deep = { a = { b = -step } }, ["naïve"] = 0, word = "x", list = { 1 }, nan = 0 / 0 }
run:log { tiny = 1e-42 * step, huge = -1e300, carry = 2 - 2 ^ -30, [("long"):rep(50)] = 0.1 }
if step == cfg.kill_at then os.execute "kill -KILL $PPID" end
"""


def numbers(metrics, prefix=""):
    for name, value in metrics.items():
        if isinstance(value, dict):
            yield from numbers(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) and prefix + name != "step":
            yield prefix + name, value


def check_against_metrics(folder):
    """With nothing purged, so that a step which is there twice shows."""
    wanted = {}
    for metrics in read_lines(folder / "metrics.jsonl"):
        for name, value in numbers(metrics):
            with np.errstate(over="ignore"):
                wanted.setdefault(name, []).append((metrics["step"], float(np.float32(value))))
    reader = event_accumulator.EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
    assert set(reader.Tags()["scalars"]) == set(wanted) >= {"deep/a/b", "phase_seconds/other", "naïve"}
    for name, values in wanted.items():
        assert [(event.step, event.value) for event in reader.Scalars(name)] == values
    return reader.Scalars("loss")


def test_every_number_is_there(run_qhost, tmp_path):
    write_recipe(tmp_path, STEP, "scale = 1, kill_at = 0")
    began = time.time()
    assert run_qhost("r.lua", "steps=300", "save_every=0").returncode == 0
    times = [event.wall_time for event in check_against_metrics(tmp_path / "run")]
    assert len(times) == 300 and times == sorted(times) and began - 2 < times[0] < times[-1] < time.time() + 1

    (events,) = tmp_path.glob("run/events.out.tfevents.*")
    events.write_bytes(events.read_bytes()[:-1000] + bytes(900))  # as after a power failure
    assert run_qhost("r.lua", "steps=301", "save_every=0").returncode == 0
    assert len(check_against_metrics(tmp_path / "run")) == 301

    for events in tmp_path.glob("run/events.out.tfevents.*"):
        events.unlink()  # as in a folder of the first release
    assert run_qhost("r.lua", "steps=302", "save_every=0").returncode == 0
    assert len(check_against_metrics(tmp_path / "run")) == 302


def test_after_a_resume_each_step_shows_once(run_qhost, tmp_path):
    write_recipe(tmp_path, STEP, "scale = 1, kill_at = 0")
    assert run_qhost("r.lua", "steps=8", "save_every=3", "kill_at=6").returncode == -signal.SIGKILL
    watching = plugin_event_accumulator.EventAccumulator(str(tmp_path / "run")).Reload()
    assert [event.step for event in watching.Tensors("loss")] == [1, 2, 3, 4, 5]

    assert run_qhost("r.lua", "steps=8", "save_every=3", "scale=60").returncode == 0
    losses = [event.value for event in check_against_metrics(tmp_path / "run")]
    assert losses == pytest.approx([1, 1 / 2, 1 / 3, 15, 12, 10, 60 / 7, 7.5])
    assert [event.tensor_proto.float_val[0] for event in watching.Reload().Tensors("loss")] == losses
