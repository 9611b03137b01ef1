"""OpenEnv's sessions and reasoning-gym's problems, for lua/qhost/environments.lua."""

from __future__ import annotations

import functools
import json
import urllib.request
from typing import Any

from qhost.worker import Refusal

Table = dict[str, Any]
sessions: dict[int, Any] = {}


def gym_problem(task: str, config: Table, seed: int) -> tuple[Any, Table]:
    """The data set and its one entry. They are rebuilt from the seed, since an entry may not fit in JSON."""
    import reasoning_gym

    problems = reasoning_gym.create_dataset(task, size=1, seed=seed, **config)
    return problems, problems[0]


def gym_question(task: str, config: Table, seed: int) -> str:
    return str(gym_problem(task, config, seed)[1]["question"])


def gym_score(task: str, config: Table, seed: int, answer: str) -> float:
    problems, entry = gym_problem(task, config, seed)
    return float(problems.score_answer(answer, entry))


@functools.cache
def action_field(url: str) -> str | None:
    """The field that the model's text fills, if the server's actions need just one."""
    import openenv  # noqa: F401 (so that its absence is known before any episode)

    with urllib.request.urlopen(f"{url.rstrip('/')}/schema", timeout=60) as reply:
        schema = json.load(reply)["action"]
    names = schema.get("required") or [name for name in schema["properties"] if name != "metadata"]
    return str(names[0]) if len(names) == 1 else None


def outcome(result: Any) -> Table:
    return {"observation": result.observation, "reward": result.reward or 0, "done": result.done}


async def reset(session: int, url: str, timeout: float, arguments: Table) -> Table:
    from openenv.core.generic_client import GenericEnvClient

    client = sessions[session] = GenericEnvClient(url, message_timeout_s=timeout)
    await client.connect()
    return outcome(await client.reset(**arguments))


async def step(session: int, action: Table) -> Table:
    if session not in sessions:
        raise Refusal("the session was lost with its Python process")
    try:
        return outcome(await sessions[session].step(action))
    except RuntimeError as error:
        if "VALIDATION_ERROR" not in str(error):
            raise
        return {"refusal": str(error), "reward": 0, "done": False}  # the model's mistake, for it to see


async def close(session: int) -> None:
    if session in sessions:
        await sessions.pop(session).close()
