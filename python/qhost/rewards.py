"""Calls reward functions as TRL and verl do, and math-verify. lua/qhost/reward/python.lua sends the samples."""

from __future__ import annotations

import importlib
import inspect
import os
import types
from typing import Any

from qhost.worker import Refusal, awaited, resolve

Table = dict[str, Any]
needs_messages: set[str] = set()  # functions that read a completion as messages, though the records have text


def convention(target: str) -> str:
    """Whose arguments the function takes: "trl", "verl", or "verl_batch" for verl's batch reward manager."""
    names = inspect.signature(resolve(target)).parameters
    if "solution_strs" in names:
        return "verl_batch"
    return (
        "verl"
        if "completions" not in names and ("ground_truth" in names or "solution_str" in names)
        else "trl"
    )


def call_with_known(target: str, given: Table) -> Any:
    """Passes the arguments that the function takes."""
    function = resolve(target)
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
        given = {name: value for name, value in given.items() if name in parameters}
    return awaited(function(**given))


def scores_of(values: Any, count: int, metrics: dict[str, list[float]]) -> Table:
    """TRL's None is a term that doesn't apply, and adds 0. verl's dict has the `score` among other figures."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, (list, tuple)) or len(values) != count:
        raise Refusal(
            f"it must return a list of {count} rewards, one for each completion, and gave {values!r:.200}"
        )
    scores = []
    for value in values:
        for name, figure in value.items() if isinstance(value, dict) else ():
            if name != "score" and isinstance(figure, (int, float)):
                metrics.setdefault(name, []).append(float(figure))
        scores.append(value["score"] if isinstance(value, dict) else 0 if value is None else value)
    return {"scores": scores, "metrics": metrics}


def trl_arguments(samples: list[Table], problems: list[Table], as_messages: bool) -> Table:
    asked = [problems[sample["problem"] - 1] for sample in samples]
    rows = [
        {"answer": each.get("answer"), "solution": each.get("answer"), **each["record"]} for each in asked
    ]
    given = {
        name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)
    }
    for name in ("prompt", "completion"):
        given.pop(name, None)
    given["prompts"] = [each["messages"] if as_messages else each["text"] for each in asked]
    given["completions"] = [
        sample.get("messages", [{"role": "assistant", "content": sample["text"]}])
        if as_messages
        else sample["text"]
        for sample in samples
    ]
    given["completion_ids"] = [list(map(int, sample["ids"].split())) for sample in samples]
    return given


def trl(target: str, samples: list[Table], problems: list[Table], state: Table) -> Table:
    metrics: dict[str, list[float]] = {}
    as_messages = target in needs_messages or any(problem["is_chat"] for problem in problems)
    given = trl_arguments(samples, problems, as_messages or any("messages" in sample for sample in samples))
    given["trainer_state"] = types.SimpleNamespace(**state)
    given["log_metric"] = lambda name, value: metrics.setdefault(name, []).append(float(value))
    given["log_extra"] = lambda name, values: None
    try:
        return scores_of(call_with_known(target, given), len(samples), metrics)
    except (TypeError, AttributeError) as error:
        if as_messages or not str(error).startswith(
            ("string indices", "'str' object has no attribute 'get'")
        ):
            raise
    needs_messages.add(target)
    return trl(target, samples, problems, state)


def verl_arguments(sample: Table, problem: Table) -> Table:
    record = problem["record"]
    rule = record.get("reward_model")
    return {
        "data_source": record.get("data_source"),
        "solution_str": sample["text"],
        "ground_truth": rule["ground_truth"] if isinstance(rule, dict) else problem.get("answer"),
        "extra_info": record.get("extra_info") or {},
    }


def verl(target: str, samples: list[Table], problems: list[Table], state: Table) -> Table:
    given = verl_arguments(samples[0], problems[0])
    # verl's own graders have other names for the completion, such as model_output, and take it first.
    names = list(inspect.signature(resolve(target)).parameters)
    if "solution_str" not in names:
        given[next(name for name in names if name not in given)] = given.pop("solution_str")
    value = call_with_known(target, given)
    if value is None:
        raise Refusal("it returned None")
    return scores_of([value], 1, {})


def verl_batch(target: str, samples: list[Table], problems: list[Table], state: Table) -> Table:
    rows = [verl_arguments(sample, problems[sample["problem"] - 1]) for sample in samples]
    given = {f"{name}s": [row[name] for row in rows] for name in rows[0]}
    return scores_of(call_with_known(target, given), len(samples), {})


def cores_for(module: str) -> int:
    """The CPU cores that workers may use. It raises at once if the module isn't installed."""
    importlib.import_module(module)
    return len(os.sched_getaffinity(0))


def math_verify(completion: str, reference: str, is_bare: bool) -> bool | None:
    """None if math-verify can't read the reference. It reads LaTeX only in a box or between dollar signs."""
    from math_verify import parse, verify

    wanted = parse(f"\\boxed{{{reference}}}" if is_bare else reference)
    return bool(verify(wanted, parse(completion))) if wanted else None
