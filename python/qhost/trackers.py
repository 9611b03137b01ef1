"""Mirrors a run's folder in W&B or MLflow, for lua/qhost/run/trackers.lua.

Each call sends the steps of metrics.jsonl that the service lacks, so none is lost to a failure or sent twice by a
resumed run. The services' own environment variables say where it goes.
"""

from __future__ import annotations

import atexit
import json
import os
import re
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Table = dict[str, Any]


def numbers(table: Table, prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from numbers(value, f"{prefix}{name}/")
        elif isinstance(value, (int, float)):
            yield prefix + name, value


class Tracker:
    last_step = 0  # that the service has
    offset = 0  # in metrics.jsonl

    def log(self, step: int, metrics: dict[str, float]) -> None:
        raise NotImplementedError

    def end(self, status: str, summary: dict[str, float]) -> None:
        raise NotImplementedError


class WandB(Tracker):
    def __init__(self, folder: Path, config: Table) -> None:
        import wandb

        kept = folder / "wandb_run_id"
        if not kept.exists():
            kept.write_text(os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12])
        self.run = wandb.init(
            id=kept.read_text().strip(),
            resume="allow",
            project=os.environ.get("WANDB_PROJECT", "qhost"),
            name=os.environ.get("WANDB_NAME", folder.resolve().name),
            dir=os.environ.get("WANDB_DIR", folder),
            config=config,
            allow_val_change=True,
        )
        self.last_step = self.run.step - 1

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self.run.log(metrics, step=step, commit=True)

    def end(self, status: str, summary: dict[str, float]) -> None:
        self.run.summary.update(summary)
        self.run.finish(exit_code=int(status == "FAILED"))


class MLflow(Tracker):
    def __init__(self, folder: Path, config: Table) -> None:
        import mlflow

        self.client, self.metric = mlflow.MlflowClient(), mlflow.entities.Metric
        kept = folder / "mlflow_run_id"
        if not kept.exists():
            experiment = mlflow.set_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", "qhost"))
            kept.write_text(
                self.client.create_run(experiment.experiment_id, run_name=folder.resolve().name).info.run_id
            )
        self.id = kept.read_text().strip()
        self.client.update_run(self.id, status="RUNNING")
        has = self.client.get_run(self.id).data
        self.last_step = int(has.metrics.get("step", 0))
        # A parameter can't change, so each keeps the value that it first had.
        added = [
            mlflow.entities.Param(name, str(value))
            for name, value in config.items()
            if name not in has.params
        ]
        self.client.log_batch(self.id, params=added)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        batch = [
            self.metric(re.sub(r"[^\w./ -]", "_", name), value, now, step) for name, value in metrics.items()
        ]
        self.client.log_batch(self.id, metrics=batch)

    def end(self, status: str, summary: dict[str, float]) -> None:
        self.log(self.last_step, {f"summary/{name}": value for name, value in summary.items()})
        self.client.set_terminated(self.id, status)


SERVICES = {"wandb": WandB, "mlflow": MLflow}
opened: dict[str, Tracker] = {}


def sync(service: str, place: str, config: Table, status: str | None = None) -> None:
    """With a status, which is FINISHED, KILLED or FAILED, it also ends the remote run."""
    folder = Path(place)
    if place not in opened:
        opened[place] = SERVICES[service](folder, config)
        atexit.register(end_if_open, service, place, config)
    tracker = opened[place]
    path = folder / "metrics.jsonl"
    with open(path if path.exists() else os.devnull, "rb") as log:
        log.seek(tracker.offset)
        for line in log:
            if not line.endswith(b"\n"):
                break
            metrics = json.loads(line) if line.strip() else {}
            if metrics.get("step", 0) > max(tracker.last_step, 0):
                tracker.log(metrics["step"], dict(numbers(metrics)))
                tracker.last_step = metrics["step"]
            tracker.offset += len(line)
    if status:
        summary = folder / "summary.json"
        has_summary = status == "FINISHED" and summary.exists()
        opened.pop(place).end(status, dict(numbers(json.loads(summary.read_text()))) if has_summary else {})


def end_if_open(service: str, place: str, config: Table) -> None:
    """For a recipe that never calls run:finish."""
    if place in opened:
        sync(service, place, config, "FINISHED")
