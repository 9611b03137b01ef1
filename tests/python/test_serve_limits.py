"""`qhost serve` under bad requests and load. QHOST_SERVE_WAVES lengthens the crowd's test."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from served import MODEL, events, serving, wait_until

TINY = str(Path(__file__).resolve().parents[1] / "cases/llama/model")
LIMITS = ["context=3000", "max_queue=64", "max_body_mib=0.25", "max_upload_gib=0.001", "cache_tokens=1"]
ENDLESS = {"input_ids": [1], "sampling_params": {"max_new_tokens": 2990, "ignore_eos": True, "n": 64}}
KEY = "a-test-key"


@pytest.fixture(scope="module")
def server(qhost):
    with serving(qhost, *LIMITS, model=TINY) as running:
        yield running


def raw_request(body, path="/generate", method="POST"):
    return (
        f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
    )


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("{", "not valid JSON"),
        ("[1]", "must be a JSON object"),
        ({}, "either text or input_ids"),
        ({"text": "hi"}, "needs a tokenizer"),
        ({"input_ids": ["1", "2"]}, "input_ids numbers"),
        ({"input_ids": []}, "can't be empty"),
        ({"input_ids": [[1], [67]]}, "input_ids[1][0] must be a token id from 0 to 66"),
        ({"input_ids": [1] * 3000}, "context length of 3000"),
        ({"input_ids": [1], "sampling_params": {"max_new_tokens": 3000}}, "context length of 3000"),
        ({"input_ids": [1], "sampling_params": {"n": 65}}, "max_queue"),
        ({"input_ids": [1], "sampling_params": {"top_k": 0}}, "top_k must be -1"),
        ({"input_ids": [1], "sampling_params": {"regex": "a+"}}, "'regex' isn't supported"),
        ({"input_ids": [1], "sampling_params": {"temprature": 1}}, "did you mean 'temperature'"),
        ({"input_ids": [1], "return_routed_experts": True}, "'return_routed_experts' isn't supported"),
        ({"input_ids": [[1], [2]], "rid": ["a"]}, "1 entries for 2 prompts"),
        ({"input_ids": [1], "lora_path": "x"}, "'x' isn't loaded"),
    ],
)
def test_bad_requests_are_named(server, body, message):
    status, reply = server.call("POST", "/generate", body)
    assert status == 400 and message in reply["error"]["message"]


def test_bodies_are_limited(server):
    large, upload = b" " * 2**21, "/adapters/x/adapter_model.safetensors"
    for method, path in [("POST", "/generate"), ("PUT", upload)]:
        assert server.call(method, path, large)[0] == 413
        assert server.call(method, path, iter([large]))[0] == 413  # chunked
    assert server.call("PUT", upload, iter([large[: 2**19]]))[0] == 200
    with server.connect() as link:
        link.sendall(b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999999\r\n\r\n")
        assert link.recv(100).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_says_to_retry_until_its_client_leaves(server, stream):
    with server.connect() as link:
        link.sendall(raw_request(json.dumps({**ENDLESS, "stream": stream}).encode()))
        wait_until(lambda: not server.is_idle())
        with server.open("POST", "/generate", {"input_ids": [1]}) as response:
            assert (response.status, response.getheader("Retry-After")) == (503, "1")
    wait_until(server.is_idle)
    server.generate(input_ids=[1], sampling_params={"max_new_tokens": 1})


def test_web_pages_are_refused_without_a_key(server):
    for headers, status in [
        ({"Origin": "https://page.example"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "127.0.0.1.page.example:30000"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Host": "localhost:8", "Content-Type": "application/json; charset=utf-8"}, 200),
    ]:
        assert server.call("POST", "/abort_request", {"rid": "x"}, headers)[0] == status


def test_a_key_guards_all_but_health_and_idle_links_close(qhost, tmp_path, capfd):
    (tmp_path / "key").write_text(KEY + "\n")
    flags = ["--api-key-file", tmp_path / "key", "idle_seconds=2"]
    with serving(qhost, *flags, model=TINY) as server, server.connect() as silent:
        assert server.call("GET", "/health")[0] == 200
        for given in ("", KEY, f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", f"Basic {KEY}"):
            for method, path in [("GET", "/v1/models"), ("PUT", "/adapters/x/adapter_config.json")]:
                assert server.call(method, path, "{}", {"Authorization": given})[0] == 401
        assert (
            server.call("GET", "/v1/models", None, {"Authorization": f"Bearer {KEY}", "Host": "b"})[0] == 200
        )
        assert silent.recv(1) == b""
    assert KEY not in capfd.readouterr().err


def test_bad_starts_are_named(run_qhost, server):
    for arguments, status, message in [
        (["--host", "0.0.0.0", "--port", "0"], 1, "needs a key"),
        (["--port", str(server.port)], 1, "Address already in use"),
        (["--port", "65536"], 2, "--port takes"),
        (["--adapters", "missing"], 2, "no folder 'missing'"),
        (["max_queue=0"], 2, "at least 1"),
        (["--port", "0", "speculate=mtp"], 1, "needs a model with an MTP layer"),
        (["rollout_async=true"], 2, "not of qhost serve"),
    ]:
        result = run_qhost("serve", MODEL, *arguments, env={**os.environ, "QHOST_API_KEY": ""})
        assert result.returncode == status and message in result.stderr


def test_sigterm_tells_requests_in_progress(qhost):
    with (
        serving(qhost, model=TINY) as server,
        server.open("POST", "/generate", {**ENDLESS, "stream": True}) as response,
    ):
        server.process.terminate()
        assert [*events(response)][-1]["error"]["code"] == 503
        assert server.process.wait(timeout=120) == 0


def test_ctrl_c_stops_a_long_sample_and_keeps_the_model(qhost):
    start = f'model = require("qhost").load "{TINY}"; print "ready"; io.flush();'
    start += "model:sample({ { 1 } }, { n = 5000, max_tokens = 4000, ignore_eos = true })"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([qhost, "--device", "cpu", "-i", "-e", start], text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            time.sleep(0.5)  # it is as right if the signal comes sooner
            process.send_signal(signal.SIGINT)
            then = 'print("length", #model:sample({ { 1 } }, { max_tokens = 2, ignore_eos = true })[1][1].tokens)\n'
            out, err = process.communicate(then, timeout=120)
        finally:
            process.kill()
    assert "interrupted" in err and "length\t3" in out


def valid_request(number):
    params = {"max_new_tokens": 4 + number % 8, "ignore_eos": True, "sampling_seed": number}
    return {"input_ids": [(number + i) % 67 for i in range(1 + number % 20)], "sampling_params": params}


def ask(server, number):
    body = {**valid_request(number), "stream": number % 16 == 0}
    with server.open("POST", "/generate", body) as response:
        if response.status == 503 and response.getheader("Retry-After"):
            return "retry"
        assert response.status == 200
        reply = [*events(response)][-1] if body["stream"] else json.load(response)
        assert len(reply["output_ids"]) == body["sampling_params"]["max_new_tokens"]
        return "answered"


def misbehave(server, number):
    long = {"input_ids": [1] * 30, "sampling_params": {"max_new_tokens": 2000, "ignore_eos": True}}
    whole = raw_request(json.dumps({**long, "stream": number % 3 == 0}).encode())
    upload = raw_request(b" " * 90000, f"/adapters/{number}/adapter_model.safetensors", "PUT")
    malformed = [b"\xff\xfenonsense\r\n\r\n", raw_request(b'{"input_ids": [1,'), raw_request(b"[" * 5000)]
    abandoned = [whole, whole, whole[:20], whole[:-9], upload[:-9]]
    sent = (malformed + abandoned)[number // 4 % 8]
    with server.connect() as link, contextlib.suppress(ConnectionError):
        link.sendall(sent)
        if sent in malformed:
            assert not link.recv(100).startswith((b"HTTP/1.1 2", b"HTTP/1.1 500"))
        elif number % 8 == 3:
            link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, b"\1\0\0\0\0\0\0\0")  # a reset
    return "malformed" if sent in malformed else "left"


def test_a_crowd_is_answered_or_told_to_retry_in_flat_memory(qhost, monkeypatch):
    # A sanitized build holds on to freed memory.
    monkeypatch.setenv("ASAN_OPTIONS", os.environ.get("ASAN_OPTIONS", "") + ":quarantine_size_mb=1")
    clients, waves = 256, int(os.environ.get("QHOST_SERVE_WAVES", "8"))
    with serving(qhost, *LIMITS, "max_queue=16", model=TINY) as server, ThreadPoolExecutor(clients) as pool:
        process = Path(f"/proc/{server.process.pid}")
        files = len(list((process / "fd").iterdir()))
        together, outcomes, resident_mib = threading.Barrier(clients), Counter(), []

        def client(number):
            together.wait()
            return misbehave(server, number) if number % 4 == 3 else ask(server, number)

        for _ in range(waves):
            outcomes.update(pool.map(client, range(clients)))
            wait_until(server.is_idle)
            wait_until(lambda: len(list((process / "fd").iterdir())) <= files)
            resident_mib.append(
                int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20
            )
        print(dict(outcomes), "MiB after each wave:", [round(mib, 1) for mib in resident_mib])
        assert outcomes["answered"] + outcomes["retry"] == 192 * waves and outcomes["answered"] > 0
        assert min(resident_mib[-3:]) < max(resident_mib[:3]) + 4
        server.generate(input_ids=[1], sampling_params={"n": 16, "max_new_tokens": 1})  # no place was lost
