"""A running `qhost serve`, and what policy:sample gives for the same request."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import time

MODEL = "builtin:glm-mini"

MAKE_ADAPTERS = """
local model = require("qhost").load "builtin:glm-mini"
for seed, name in ipairs { "a", "b" } do
  local policy = model:lora { rank = 4 * seed, seed = seed, targets = "all" }
  policy:backward({ { tokens = { 1, 2, seed, 4 } } }, function(t) return -t.logp:sum() end)
  policy:step { lr = 0.02 }
  policy:save(name)
end
"""

SAMPLE = """
local json, model = require "qhost.json", require("qhost").load("builtin:glm-mini", { exact = true })
for _, call in ipairs(json.decode(io.read "*a")) do
  local policy = call.adapter and model:lora { from = call.adapter } or model
  local group = policy:sample({ call.prompt }, call.options)[1]
  group[1].score = policy:score({ { tokens = call.prompt } })[1].logp
  print(json.encode(group))
end
"""


def sample_in_process(qhost, folder, calls, *flags):
    """For each {prompt, options, adapter}, its group of samples, cut down to their completions."""
    command = [qhost, *flags, "-e", SAMPLE]
    lines = subprocess.check_output(command, input=json.dumps(calls), cwd=folder, text=True, timeout=300)
    groups = [json.loads(line) for line in lines.split("\n")[:-1]]
    for call, group in zip(calls, groups, strict=True):
        for sample in group:
            sample["tokens"] = sample["tokens"][len(call["prompt"]) :]
            sample["logp"] = sample["sample_logp"][len(call["prompt"]) :]
    return groups


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Server:
    def __init__(self, process):
        self.process = process
        line = process.stdout.readline()
        assert line.startswith("listening on http://127.0.0.1:"), line
        self.url = line.split()[-1]
        self.port = int(self.url.rsplit(":", 1)[1])

    @contextlib.contextmanager
    def open(self, method, path, body=None, headers=None):
        """The response, unread. Leaving the block disconnects."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)) as link:
            link.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
            with link.getresponse() as response:
                yield response

    def call(self, method, path, body=None, headers=None):
        with self.open(method, path, body, headers) as response:
            is_json = response.getheader("Content-Type") == "application/json"
            return response.status, json.load(response) if is_json else response.read().decode()

    def post(self, path, **body):
        return self.call("POST", path, body)

    def generate(self, **body):
        status, reply = self.post("/generate", **body)
        assert status == 200, reply
        return reply

    def upload(self, name, folder):
        for file in ("adapter_config.json", "adapter_model.safetensors"):
            assert self.call("PUT", f"/adapters/{name}/{file}", (folder / file).read_bytes())[0] == 200

    def load(self, name, path=None):
        return self.post("/load_lora_adapter", lora_name=name, lora_path=str(path or name))

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=300)

    def is_idle(self):
        return self.call("POST", "/flush_cache")[0] == 200


def events(response):
    """A stream's server-sent events, as they come."""
    for line in response:
        if line == b"data: [DONE]\n":
            return
        if line.strip():
            yield json.loads(line.removeprefix(b"data: "))
    raise AssertionError("the stream ended without [DONE]")


@contextlib.contextmanager
def serving(qhost, *arguments, model=MODEL, **env):
    command = [qhost, "serve", model, "--port", "0", *arguments]
    env = {**os.environ, "QHOST_API_KEY": "", **env}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            yield Server(process)
            process.terminate()
            assert process.wait(timeout=120) == 0
        finally:
            process.kill()
