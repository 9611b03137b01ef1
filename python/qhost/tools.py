"""Describes a function as a tool, from its signature and its docstring."""

from __future__ import annotations

import collections.abc
import inspect
import re
import types
import typing
from typing import Any

from qhost.worker import Refusal, resolve

SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
SECTION = re.compile(r"^(Args|Arguments|Parameters|Returns|Raises|Yields|Examples?):$", re.MULTILINE)


def schema_of(hint: Any) -> dict[str, Any]:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any:
        return {}
    if hint in SCALARS:
        return {"type": SCALARS[hint]}
    if origin is typing.Literal:
        return {**schema_of(type(arguments[0])), "enum": list(arguments)}
    if origin is typing.Union or origin is getattr(types, "UnionType", None):
        alternatives = [schema_of(argument) for argument in arguments]
        return {"anyOf": alternatives} if all(alternatives) else {}
    if origin in (list, collections.abc.Sequence):
        return {"type": "array", **({"items": schema_of(arguments[0])} if arguments else {})}
    if origin in (dict, collections.abc.Mapping):
        return {"type": "object"}
    raise Refusal(f"a model can't write a {hint} in JSON; use str, int, float, bool, Literal, list or dict")


def read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """Its opening, and what its section `Args:` says of each argument."""
    summary, *sections = SECTION.split(text)
    notes = {}
    for title, body in zip(sections[::2], sections[1::2]):  # noqa: B905 (Python 3.9 has no `strict`)
        if title in ("Args", "Arguments", "Parameters"):
            entries = re.split(r"^(\w+)(?: \(.*?\))?:", inspect.cleandoc(body), flags=re.MULTILINE)
            notes = {entries[i]: " ".join(entries[i + 1].split()) for i in range(1, len(entries), 2)}
    return summary.strip(), notes


def describe(target: str, has_parameters: bool) -> dict[str, Any]:
    """`has_parameters` says that the recipe gives their schema itself."""
    function = resolve(target)
    summary, notes = read_docstring(inspect.getdoc(function) or "")
    described: dict[str, Any] = {"name": re.split("[:.]", target)[-1], "description": summary}
    if has_parameters:
        return described
    hints = typing.get_type_hints(function)
    schema: dict[str, Any] = {"type": "object", "properties": {}, "required": []}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise Refusal(f"a model gives arguments by name, and '{name}' takes none")
        if parameter.kind is parameter.VAR_KEYWORD:
            schema["additionalProperties"] = True
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            note = {"description": notes[name]} if name in notes else {}
            schema["properties"][name] = {**schema_of(hints.get(name, Any)), **note}
            schema["required"] += [name] if parameter.default is parameter.empty else []
    return {**described, "parameters": schema}
