"""Calls functions for lua/qhost/python/. A message on the socket is one line:

to the worker     [id, target, arguments, keywords, on_a_thread]
from the worker   ID started, and then ID value JSON, ID floats JSON or ID error JSON

`floats` is a value in which {"__float__": "nan"} stands for a number that JSON lacks.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import inspect
import json
import os
import signal
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable
from typing import Any, BinaryIO

SOCKET, REPORT = 3, 4  # as host/io/child.h has them
PACKAGES = {"math_verify": "math-verify", "reasoning_gym": "reasoning-gym"}  # where pip's name differs
PROCESS = os.getpid()
importing, sending = threading.RLock(), threading.Lock()


class Refusal(Exception):
    """A fault in what the user gave, which needs no traceback."""


class EmbeddedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, sources: dict[str, str]) -> None:
        self.sources = sources

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name in self.sources else None

    def exec_module(self, module: types.ModuleType) -> None:
        exec(compile(self.sources[module.__name__], f"<{module.__name__}>", "exec"), module.__dict__)


@functools.cache
def import_file(path: str) -> types.ModuleType:
    """As `python FILE` would, it finds the files beside it."""
    if not os.path.isfile(path):
        raise Refusal(f"there is no file {path}")
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
    stem = os.path.basename(path).removesuffix(".py")
    name = f"{stem}_{len(sys.modules)}" if stem in sys.modules else stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def resolve(target: str) -> Callable[..., Any]:
    """The function that FILE.py:NAME or MODULE:NAME stands for."""
    place, _, name = target.rpartition(":")
    with importing:
        found: Any = import_file(place) if place.endswith(".py") else importlib.import_module(place)
    for part in name.split("."):
        if not hasattr(found, part):
            known = [key for key, value in vars(found).items() if inspect.isfunction(value) and key[0] != "_"]
            raise Refusal(f"{place} has no '{name}'; its functions are: {', '.join(known[:30]) or 'none'}")
        found = getattr(found, part)
    if not callable(found):
        raise Refusal(f"{target} is a {type(found).__name__}, not a function")
    return found  # type: ignore[no-any-return]


@functools.cache
def event_loop() -> Any:
    """One loop for all calls, since an async client belongs to the loop that first used it."""
    import asyncio

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def awaited(value: Any) -> Any:
    """A function's result, awaited if it is a coroutine."""
    if not inspect.iscoroutine(value):
        return value
    with importing:
        import asyncio

        loop = event_loop()
    return asyncio.run_coroutine_threadsafe(value, loop).result()


def plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's and PyTorch's
        return value.tolist()
    raise Refusal(
        f"it returned a {type(value).__name__}; return numbers, text, booleans, lists, dicts or None"
    )


def encode(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=plain)
    if "NaN" not in text and "Infinity" not in text:
        return f"value {text}"
    marked = json.loads(text, parse_constant=lambda name: {"__float__": str(float(name))})
    return f"floats {json.dumps(marked, ensure_ascii=False)}"


def describe(error: BaseException) -> str:
    """The traceback without the bridge's own frames. Its last line is the exception."""
    if isinstance(error, Refusal):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if frame.filename[0] != "<" and frame.filename != importlib.__file__]
    lines = ["Traceback (most recent call last):\n", *traceback.format_list(own)] if own else []
    if isinstance(error, ModuleNotFoundError) and error.name:
        package = error.name.partition(".")[0]
        install = f"{sys.executable} -m pip install {PACKAGES.get(package, package)}"
        lines.insert(0, f"run `{install}`, or set QHOST_PYTHON to an interpreter that has it\n")
    return "".join(lines + traceback.format_exception_only(type(error), error)).rstrip()


def answer(
    replies: BinaryIO, number: int, target: str, arguments: list[Any], keywords: dict[str, Any]
) -> None:
    def send(reply: str) -> None:
        with sending, contextlib.suppress(BrokenPipeError):
            replies.write(f"{number} {reply}\n".encode(errors="replace"))
            replies.flush()

    try:
        function = resolve(target)
        send("started")
        reply = encode(awaited(function(*arguments, **keywords)))
    except BaseException as error:  # sys.exit() too
        reply = f"error {json.dumps(describe(error), ensure_ascii=False)}"
    if os.getpid() != PROCESS:  # the function forked, and its child came back here
        os._exit(0)
    send(reply)


def end_with_qhost() -> None:
    """Leaves a process that kills this group once qhost is gone, even if the worker is stuck in native code."""
    # Slurm sends these to every process. The worker ignores them, so that qhost can finish its step.
    stops = (signal.SIGTERM, signal.SIGUSR1)
    for number in stops:
        signal.signal(number, lambda *_: None)
    if os.fork() == 0:
        os.closerange(1, REPORT + 1)
        os.read(0, 1)
        time.sleep(0.1)  # an idle worker ends by itself, and flushes its files
        os.killpg(0, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.register_at_fork(after_in_child=lambda: [signal.signal(number, signal.SIG_DFL) for number in stops])


def main(requests: BinaryIO, sources: dict[str, str]) -> None:
    end_with_qhost()
    for descriptor in (SOCKET, REPORT):
        os.set_inheritable(descriptor, False)
    faulthandler.enable(REPORT)
    faulthandler.register(signal.SIGUSR2, REPORT)
    sys.meta_path.insert(0, EmbeddedModules(sources))
    replies = open(SOCKET, "wb", closefd=False)  # noqa: SIM115
    with contextlib.suppress(ConnectionResetError):
        for line in requests:
            if not line.endswith(b"\n"):
                break
            *call, on_a_thread = json.loads(line)
            if on_a_thread:
                threading.Thread(target=answer, args=(replies, *call), daemon=True).start()
            else:
                answer(replies, *call)
