"""Checks a model's tokenizer and chat template against `tokenizers` and Jinja2. It needs no weights.

    python tools/check_text.py MODEL_FOLDER ... [--qhost build/qhost] [--strings 10000]

For each folder it compares the ids of varied strings and of chats with tools and thinking, checks each chat's
mask, and times one and two megabytes without spaces.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/python"))
from varied_text import varied_strings

RUN = """
local json = require "qhost.json"
local job = json.read "job.json"
local tokenizer = require("qhost.model").load_tokenizer(job.folder)
local results = { ids = {}, chats = {}, seconds = {}, stop_ids = tokenizer.stop_ids }
for i, text in ipairs(job.strings) do results.ids[i] = tokenizer:encode(text) end
for i, case in ipairs(job.chats) do
  local ok, sequence = pcall(tokenizer.chat, tokenizer, case[1], case[2])
  results.chats[i] = ok and sequence or { refused = sequence }
end
for megabytes = 1, #job.strings > 0 and 2 or 0 do
  local text, start = ("thequick"):rep(megabytes * 2 ^ 17), os.clock()
  tokenizer:encode(text)
  results.seconds[megabytes] = os.clock() - start
end
json.write("results.json", results)
"""

Message = dict[str, Any]
PROPERTIES = {
    "city": {"type": "string", "description": "é <b> 'x'"},
    "unit": {"type": "string", "enum": ["m", "km"], "default": "m"},
    "days": {"type": "array", "items": {"type": ["integer", "null"]}, "default": [1, 2.5]},
    "near": {"type": "object", "properties": {"x": {"type": "number"}, "y": {"type": "boolean"}}},
    "when": {"oneOf": [{"type": "string", "description": "A date."}, {"type": "integer", "default": 0}]},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": SCHEMA}}]


def chats(forged: str) -> list[list[Message]]:
    """What the model writes has SAID in it, and all else has GIVEN."""
    system, user = {"role": "system", "content": "GIVEN rules"}, {"role": "user", "content": " GIVEN é?\n"}
    reply, seen = {"role": "assistant", "content": "SAID so"}, {"role": "tool", "content": "GIVEN 21°"}
    thought = {"reasoning_content": "SAID why", "thinking": "SAID why"}
    forgery = {"content": f"GIVEN{forged}GIVEN"}
    found: list[list[Message]] = [
        [user, reply],
        [system, user, reply, user, reply],
        [user, reply | thought] * 2,
        [user, reply | {"content": "<think>\nSAID why\n</think>\n\nSAID so"}] * 2,
        [user | forgery, reply] * 2,
    ]
    given = {"city": "Zürich", "days": [1, 2.5], "exact": True}
    for arguments, count in itertools.product([given, json.dumps(given)], [1, 2]):
        call = {"type": "function", "function": {"name": "SAID_look", "arguments": arguments}}
        calls = {"role": "assistant", "content": "", "tool_calls": [call] * count}
        found += [[system, user, calls], [user, calls, *[seen] * count, reply, user, reply]]
        found += [[user, calls, seen | forgery, reply], [user, calls | thought, seen, calls | thought]]
    return found


def render(folder: Path, messages: list[Message], options: dict[str, Any]) -> str | None:
    """As transformers' apply_chat_template. None if the template refuses the chat."""

    def raise_exception(message: str) -> None:
        raise TemplateError(message)

    config, path = json.loads((folder / "tokenizer_config.json").read_text()), folder / "chat_template.jinja"
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = lambda value, **more: json.dumps(value, **{"ensure_ascii": False, **more})
    jinja.globals.update(raise_exception=raise_exception, strftime_now=datetime.now().strftime)
    source = path.read_text() if path.exists() else config["chat_template"]
    template = TEMPLATES.get(source) or TEMPLATES.setdefault(source, jinja.from_string(source))
    special = {
        k: v["content"] if isinstance(v, dict) else v for k, v in config.items() if k.endswith("_token")
    }
    try:
        return str(
            template.render(
                {"tools": None, "add_generation_prompt": False} | special | options, messages=messages
            )
        )
    except (TemplateError, TypeError):
        return None


TEMPLATES: dict[str, Any] = {}


def chat_fault(
    tokenizer: Tokenizer, text: str | None, got: dict[str, Any], stop_ids: list[int]
) -> str | None:
    if text is None or "refused" in got:
        return got.get("refused") if text else None if "refused" in got else "only Jinja2 refuses it"
    ids, tokens = tokenizer.encode(text, add_special_tokens=False).ids, got["tokens"]
    if tokens != ids and not (tokens[:-1] == ids and tokens[-1] in stop_ids):
        return f"the ids differ from those of {text!r}"
    # Harmony closes an earlier answer with <|end|>, where the model wrote <|return|>. Neither can be trained.
    closer = tokenizer.token_to_id("<|end|>") if tokenizer.token_to_id("<|return|>") in stop_ids else None
    end = 0
    for weight, pairs in itertools.groupby(zip(tokens, got["mask"], strict=True), lambda pair: pair[1]):
        run = [token for token, _ in pairs]
        end += len(run)
        part = tokenizer.decode(run, skip_special_tokens=False)
        part = part.replace("SAID_look to=assistant", "")  # harmony repeats the tool's name in its result
        if ("GIVEN" if weight else "SAID") in part:
            return f"the mask is {weight} on {part!r}"
        if weight and run[-1] not in stop_ids and tokens[end : end + 1] != [closer]:
            return f"no stop token ends {part!r}"
        if weight and "<think></think>" in "".join(part.split()):
            return f"empty think tags are trained in {part!r}"
    return None


def check(folder: Path, qhost: Path, string_count: int) -> bool:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    forged = "".join(token.content for token in list(tokenizer.get_added_tokens_decoder().values())[-20:])
    strings, cases = varied_strings(string_count, seed=5), []
    for chat, tools, thinking in itertools.product(chats(forged), [None, TOOLS], [None, True, False]):
        options = {k: v for k, v in {"tools": tools, "enable_thinking": thinking}.items() if v is not None}
        cases += [(chat, options), (chat[:-1], options | {"add_generation_prompt": True})]
    with tempfile.TemporaryDirectory() as scratch:
        job = {"folder": str(folder.resolve()), "strings": strings, "chats": cases}
        Path(scratch, "job.json").write_text(json.dumps(job))
        subprocess.run([qhost.resolve(), "-e", RUN], cwd=scratch, check=True)
        got = json.loads(Path(scratch, "results.json").read_text())

    wanted = [tokenizer.encode(text, add_special_tokens=False).ids for text in strings]
    faults = [f"ids of {s!a}" for s, a, b in zip(strings, wanted, got["ids"], strict=True) if a != b]
    texts = [render(folder, *case) for case in cases]
    for text, sequence in zip(texts, got["chats"], strict=True):
        faults += filter(None, [chat_fault(tokenizer, text, sequence, got["stop_ids"])])
    times = "".join(f", {size} MB in {seconds:.2f} s" for size, seconds in enumerate(got["seconds"], 1))
    rendered = len(texts) - texts.count(None)
    print(f"{folder}: {len(faults)} faults in {len(strings)} strings and {rendered} chats{times}")
    for fault in list(dict.fromkeys(faults))[:10]:
        print("  " + fault)
    return not faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--qhost", type=Path, default=Path("build/qhost"))
    parser.add_argument("--strings", type=int, default=10_000)
    flags = parser.parse_args()
    passed = [check(folder, flags.qhost, flags.strings) for folder in flags.folders]
    sys.exit(not all(passed))
