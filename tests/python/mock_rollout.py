"""Stand-ins for SGLang 0.5.23 and vLLM 0.35.0, strict about what they are sent.

Field names, defaults, reply and error shapes, and what each does to log-probs follow those releases' sources.
They do their own sampling, from the plain next-token log-probs that a qhost process computes for them.
"""

import base64
import contextlib
import io
import json
import random
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np

SCORER = """
local q, json = require "qhost", require "qhost.json"
local model = q.load(NAME)
local scorers = { [0] = model }
local function answer(asked)
  if asked.load then
    table.insert(scorers, model:lora { from = asked.load })
    return #scorers
  end
  if asked.decode then return model.tokenizer:decode(asked.decode) end
  if not asked.tokens then return json.read(model.folder .. "/config.json") end
  local batch, logp, routes = {}, {}, asked.routes and {}
  for i, experts in ipairs(asked.routes or {}) do
    routes[i] = ("%c\\0"):rep(#experts):format(unpack(experts))
  end
  for id = 1, model.vocab_size do
    batch[id] = { tokens = { unpack(asked.tokens) }, routes = routes }
    table.insert(batch[id].tokens, id - 1)
  end
  for id, score in ipairs(scorers[asked.adapter]:score(batch)) do logp[id] = score.logp[#score.logp] end
  return logp
end
for line in io.lines() do print(json.encode(answer(json.decode(line)))) end
"""


class Scorer:
    def __init__(self, qhost, model):
        command = [qhost, "-e", f"local NAME = {json.dumps(str(model))}" + SCORER]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.model, self.lock, self.answers = str(model), threading.Lock(), {}
        config = self.ask(config=True)
        self.config = config.get("text_config", config)

    def ask(self, **question):
        line = json.dumps(question)
        with self.lock:
            if line not in self.answers or "load" in question:
                print(line, file=self.process.stdin, flush=True)
                self.answers[line] = json.loads(self.process.stdout.readline())
            return self.answers[line]

    def close(self):
        self.process.communicate()


class Refusal(Exception):
    def __init__(self, status, body, **headers):
        self.status, self.body, self.headers = status, body, headers


def log_softmax(logits):
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def truncate(logits, top_k, top_p):
    order = np.argsort(-logits)
    mass = np.exp(log_softmax(logits))[order]
    dropped = (np.arange(len(order)) >= (top_k if top_k > 0 else len(order))) | (
        np.cumsum(mass) - mass > top_p
    )
    return np.where(np.isin(np.arange(len(order)), order[dropped]), -np.inf, logits)


def with_defaults(given, fields):
    """Raises TypeError unless each given field is one of `fields`, {name: (type, default)}, and of its type."""
    for name, value in given.items():
        kind = fields[name][0] if name in fields else ()
        if type(value) not in ((int, float) if kind is float else (kind,)):
            raise TypeError(f"{name}: unexpected {value!r}")
    return {name: given.get(name, default) for name, (_, default) in fields.items()}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def respond(self):
        mock, headers = self.server.mock, {}
        mock.connections.add(self.connection)
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.loads(raw) if raw else None
        mock.log.append((self.path, body))
        try:
            key = mock.admin_key if mock.admin_key and self.path.endswith("_lora_adapter") else mock.key
            if key and self.headers["Authorization"] != f"Bearer {key}":
                raise Refusal(401, {"error": "Unauthorized"})
            if raw and self.headers["Content-Type"] != "application/json":
                raise mock.schema_error("the body isn't JSON")
            mock.before(self.path, body)
            route = mock.ROUTES.get((self.command, self.path))
            if not route:
                raise Refusal(404, {"detail": "Not Found"})
            try:
                status, reply = 200, route(mock, body)
            except TypeError as fault:
                raise mock.schema_error(str(fault)) from None
            mock.after(self.path, reply)
        except Refusal as refusal:
            status, reply, headers = refusal.status, refusal.body, refusal.headers
        data = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = respond


class Listener(ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, *_):
        pass  # a client that has left


class Mock:
    """`before(path, body)` and `after(path, reply)` let a test hold up, refuse or spoil a call."""

    admin_key = None

    def __init__(self, scorer, key=None, returns_routes=False, ignores_adapters=False):
        self.scorer, self.key, self.returns_routes = scorer, key, returns_routes
        self.ignores_adapters = ignores_adapters
        self.before = self.after = lambda *_: None
        self.log, self.port, self.connections, self.stopping = [], 0, set(), threading.Event()
        self.start()

    def start(self):
        self.loaded = {}
        self.cached = {}  # a name keeps its first weights for ever, as a prefix cache would
        self.listener = Listener(("127.0.0.1", self.port), Handler)
        self.listener.mock, self.port = self, self.listener.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self.listener.serve_forever, args=(0.01,), daemon=True).start()

    def kill(self):
        self.listener.shutdown()
        self.listener.server_close()
        while self.connections:
            with contextlib.suppress(OSError):
                self.connections.pop().shutdown(socket.SHUT_RDWR)

    def wait_until(self, condition):
        """Holds up a call, at most until the test ends."""
        while not condition() and not self.stopping.wait(0.005):
            pass

    def bodies(self, ending):
        return [body for path, body in self.log if path.endswith(ending)]

    def generations(self):
        """The adapter and the body of each."""
        return [(body[self.ADAPTER], body) for body in self.bodies(self.GENERATE)]

    def read_adapter(self, name, path):
        if not (Path(path).is_absolute() and (Path(path) / "adapter_config.json").exists()):
            return False
        self.loaded[name] = self.cached.setdefault(name, self.scorer.ask(load=path))
        return True

    def routes(self, name, tokens):
        """[tokens, layers, top_k], with zeros in the dense layers. They aren't the trainer's, and vary by adapter."""
        c = self.scorer.config
        routes = np.zeros((len(tokens), c["num_hidden_layers"], c["num_experts_per_tok"]), np.int32)
        for at, layer in np.ndindex(routes.shape[:2]):
            if layer >= c["first_k_dense_replace"]:
                rng = random.Random(str((name, at, layer, tokens[at])))
                routes[at, layer] = rng.sample(range(c["n_routed_experts"]), routes.shape[2])
        return routes

    def decode(self, name, prompt, count, seed, distributions, stop_ids, stop_strings):
        """`distributions(raw)` gives the logits to draw from, and those to report. Returns ids, log-probs, stop."""
        if len(prompt) + count > self.scorer.config["max_position_embeddings"]:
            raise self.value_error("Requested token count exceeds the model's maximum context length")
        adapter = 0 if self.ignores_adapters or name is None else self.loaded[name]
        rng, ids, logps = np.random.default_rng(seed), [], []
        while len(ids) < count:
            question = dict(adapter=adapter, tokens=prompt + ids)
            if self.returns_routes:
                question["routes"] = self.routes(name, prompt + ids).reshape(len(prompt + ids), -1).tolist()
            drawn, reported = distributions(np.array(self.scorer.ask(**question)))
            ids.append(int(rng.choice(len(drawn), p=np.exp(log_softmax(drawn)))))
            logps.append(float(log_softmax(reported)[ids[-1]]))
            if ids[-1] in stop_ids:
                return ids, logps, ids[-1]
            for stop in stop_strings:
                if stop in self.scorer.ask(decode=ids):
                    return ids, logps, stop
        return ids, logps, None

    def eos(self):
        ids = self.scorer.config["eos_token_id"]
        return ids if isinstance(ids, list) else [ids]


class SGLang(Mock):
    GENERATE, ADAPTER = "/generate", "lora_path"
    REQUEST = dict(
        rid=(str, None),
        input_ids=(list, None),
        sampling_params=(dict, {}),
        return_logprob=(bool, False),
        logprob_start_len=(int, -1),
        lora_path=(str, None),
        return_routed_experts=(bool, False),
        stream=(bool, False),
    )
    SAMPLING = dict(
        max_new_tokens=(int, 128),
        stop=(list, []),
        stop_token_ids=(list, []),
        temperature=(float, 1),
        top_p=(float, 1),
        top_k=(int, -1),
        n=(int, 1),
        ignore_eos=(bool, False),
        skip_special_tokens=(bool, True),
        logit_bias=(dict, {}),
        sampling_seed=(int, None),
    )

    @staticmethod
    def value_error(message):
        return Refusal(400, {"error": {"message": message}})

    @staticmethod
    def schema_error(message):
        return Refusal(400, {"error": message})

    @staticmethod
    def server_error(message, status=500):
        return Refusal(
            status, dict(object="error", message=message, type=str(status), param=None, code=status)
        )

    @staticmethod
    def abort(reply):
        reply["meta_info"]["finish_reason"] = dict(
            type="abort", message="Aborted", status_code=None, err_type=None
        )
        del reply["meta_info"]["prompt_tokens"]

    def info(self, _):
        return dict(model_path=self.scorer.model, is_generation=True, weight_version="default")

    def updated(self, fault=None):
        if fault:
            raise Refusal(400, dict(success=False, error_message=fault, loaded_adapters=None))
        return dict(success=True, error_message="", loaded_adapters={name: name for name in self.loaded})

    def load(self, body):
        body = with_defaults(body, dict(lora_name=(str, None), lora_path=(str, None), pinned=(bool, False)))
        name = body["lora_name"]
        if name in self.loaded:
            return self.updated(f"Failed to load LoRA adapter {name} because it is already loaded")
        return self.updated(
            None if self.read_adapter(name, body["lora_path"]) else "No such file or directory"
        )

    def unload(self, body):
        name = with_defaults(body, dict(lora_name=(str, None)))["lora_name"]
        return self.updated(None if self.loaded.pop(name, None) else f"LoRA with name {name} does not exist.")

    def generate(self, body):
        body = with_defaults(body, self.REQUEST)
        o, name, prompt = (
            with_defaults(body["sampling_params"], self.SAMPLING),
            body["lora_path"],
            body["input_ids"],
        )
        if not (0 < o["top_p"] <= 1 and (o["top_k"] == -1 or o["top_k"] >= 1) and len(o["stop"]) <= 32):
            raise self.value_error("top_p, top_k or stop is out of range")
        if name is not None and name not in self.loaded:
            raise self.value_error(f"Got LoRA adapter that has never been loaded: {name}")

        def distributions(raw):
            logits = raw.astype(np.float32)
            for token, bias in o["logit_bias"].items():
                logits[int(token)] += np.float32(bias)
            tempered = logits.astype(float) / o["temperature"]
            return truncate(tempered, o["top_k"], o["top_p"]), logits if o["top_k"] == 1 else tempered

        stop_ids = [] if o["ignore_eos"] else o["stop_token_ids"] + self.eos()
        count = o["max_new_tokens"]
        ids, logps, stop = self.decode(
            name, prompt, count, o["sampling_seed"], distributions, stop_ids, o["stop"]
        )
        meta = dict(id=body["rid"], prompt_tokens=len(prompt), completion_tokens=len(ids), cached_tokens=0)
        is_full = len(ids) == count
        meta["finish_reason"] = (
            dict(type="length", length=count) if is_full else dict(type="stop", matched=stop)
        )
        if body["return_logprob"]:
            meta["output_token_logprobs"] = [
                [logp, token, None] for logp, token in zip(logps, ids, strict=True)
            ]
        if body["return_routed_experts"] and self.returns_routes:
            meta["routed_experts"] = base64.b64encode(self.routes(name, prompt + ids[:-1]).tobytes()).decode()
        return dict(text="never read", output_ids=ids, meta_info=meta)

    ROUTES = {
        ("GET", "/get_model_info"): info,
        ("POST", "/load_lora_adapter"): load,
        ("POST", "/unload_lora_adapter"): unload,
        ("POST", "/generate"): generate,
    }


class Vllm(Mock):
    """As started by default, with raw log-probs."""

    GENERATE, ADAPTER, IS_PROCESSED = "/v1/completions", "model", False
    REQUEST = dict(  # the sampling defaults stand for those of a model's generation_config.json
        request_id=(str, "random"),
        model=(str, None),
        prompt=(list, None),
        max_tokens=(int, 16),
        n=(int, 1),
        seed=(int, None),
        temperature=(float, 0.7),
        top_p=(float, 0.8),
        top_k=(int, 20),
        min_p=(float, 0.05),
        repetition_penalty=(float, 1.1),
        presence_penalty=(float, 0),
        frequency_penalty=(float, 0),
        stop=(list, []),
        stop_token_ids=(list, []),
        ignore_eos=(bool, False),
        skip_special_tokens=(bool, True),
        allowed_token_ids=(list, None),
        logprobs=(int, None),
        return_token_ids=(bool, False),
        return_tokens_as_token_ids=(bool, False),
    )

    @staticmethod
    def server_error(message, status=500, kind="InternalServerError"):
        return Refusal(status, {"error": dict(message=message, type=kind, param=None, code=status)})

    def value_error(self, message):
        return self.server_error(message, 400, "BadRequestError")

    schema_error = value_error

    @staticmethod
    def abort(reply):
        reply["choices"][0]["finish_reason"] = "abort"

    def models(self, _):
        names = [self.scorer.model, *self.loaded]
        return dict(object="list", data=[dict(id=name, object="model", owned_by="vllm") for name in names])

    def load(self, body):
        body = with_defaults(
            body, dict(lora_name=(str, None), lora_path=(str, None), load_inplace=(bool, False))
        )
        name = body["lora_name"]
        if name in self.loaded:
            raise self.server_error(
                f"The lora adapter '{name}' has already been loaded.", 400, "InvalidUserInput"
            )
        if not self.read_adapter(name, body["lora_path"]):
            raise self.server_error(f"No adapter found for {body['lora_path']}", 404, "NotFoundError")
        return f"Success: LoRA adapter '{name}' added successfully."

    def unload(self, body):
        name = with_defaults(body, dict(lora_name=(str, None)))["lora_name"]
        if not self.loaded.pop(name, None):
            raise self.server_error(f"The lora adapter '{name}' cannot be found.", 404, "NotFoundError")
        return f"Success: LoRA adapter '{name}' removed successfully."

    def generate(self, body):
        o = with_defaults(body, self.REQUEST)
        name, prompt, allowed = o["model"], o["prompt"], o["allowed_token_ids"]
        if not (0 < o["top_p"] <= 1 and o["top_k"] >= -1 and len(o["stop"]) <= 4 and allowed != []):
            raise self.value_error("top_p, top_k, stop or allowed_token_ids is out of range")
        if (o["min_p"], o["repetition_penalty"]) != (0, 1):
            raise self.value_error("the model's defaults would change the distribution")
        if name not in self.loaded:
            raise self.server_error(f"The model `{name}` does not exist.", 404, "NotFoundError")

        def distributions(raw):
            kept = raw if allowed is None else np.where(np.isin(np.arange(len(raw)), allowed), raw, -np.inf)
            drawn = truncate(kept / max(o["temperature"], 0.01), o["top_k"], o["top_p"])
            return drawn, drawn if self.IS_PROCESSED else raw

        stop_ids = o["stop_token_ids"] + ([] if o["ignore_eos"] else self.eos())
        ids, logps, stop = self.decode(
            name, prompt, o["max_tokens"], o["seed"], distributions, stop_ids, o["stop"]
        )
        choice = dict(index=0, text="never read", finish_reason="length" if stop is None else "stop")
        choice |= dict(stop_reason=stop, token_ids=None, logprobs=None, routed_experts=None)
        if o["return_token_ids"]:
            choice |= dict(token_ids=ids, prompt_token_ids=prompt)
        if o["logprobs"] is not None:
            if not o["return_tokens_as_token_ids"]:
                raise self.value_error("Unable to get tokenizer because `skip_tokenizer_init=True`")
            choice["logprobs"] = dict(
                token_logprobs=logps, tokens=["?"] * len(ids), top_logprobs=[{}] * len(ids)
            )
        if self.returns_routes:
            np.save(npy := io.BytesIO(), self.routes(name, prompt + ids[:-1]).astype(np.uint8))
            choice["routed_experts"] = base64.b64encode(npy.getvalue()).decode()
        usage = dict(prompt_tokens=len(prompt), completion_tokens=len(ids), total_tokens=len(prompt + ids))
        return dict(
            id=f"cmpl-{o['request_id']}", object="text_completion", model=name, choices=[choice], usage=usage
        )

    ROUTES = {
        ("GET", "/v1/models"): models,
        ("POST", "/v1/load_lora_adapter"): load,
        ("POST", "/v1/unload_lora_adapter"): unload,
        ("POST", "/v1/completions"): generate,
    }


class ProcessedVllm(Vllm):
    """With --logprobs-mode processed_logprobs."""

    IS_PROCESSED = True
