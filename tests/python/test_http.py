"""lua/qhost/http.lua, against a local server."""

import os
import signal
import socket
import subprocess
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def respond(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with server.lock:
            server.hits[self.path] += 1
            hits = server.hits[self.path]
        if self.path == "/together":
            with server.lock:
                server.inside += 1
                server.most_inside = max(server.most_inside, server.inside)
            server.barrier.wait(60)
            with server.lock:
                server.inside -= 1
        if self.path == "/mark" and hits == 5:
            server.mark.touch()
        if self.path == "/hang":
            server.is_hanging.set()
            self.close_connection = True
            self.rfile.read(1)  # until the client leaves
        elif self.path == "/busy" or (self.path == "/flaky" and hits < 3):
            self.reply(503)
        elif self.path == "/moved":
            self.reply(307, Location="/elsewhere")
        elif self.path.startswith("/denied"):
            self.reply(401, f"bad\x1b[2J\n{self.headers['Authorization']}".encode())
        else:
            self.reply(200, f"{self.command} {self.headers['Content-Type']} ".encode() + body)

    do_GET = do_POST = do_PUT = respond


@pytest.fixture
def server(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.lock, server.hits, server.inside, server.most_inside = threading.Lock(), Counter(), 0, 0
        server.barrier, server.is_hanging, server.mark = (
            threading.Barrier(4),
            threading.Event(),
            tmp_path / "mark",
        )
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.prelude = f"local url, http = '{server.url}', require 'qhost.http'\n"
        server.prelude += "local client = http.client { max_in_flight = 4 }\n"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def lua(run_qhost, server):
    def run(code, env=None):
        result = run_qhost("-e", server.prelude + code, env=env)
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    return run


def test_requests_run_together_up_to_the_limit_and_keep_their_order(lua, server):
    lines = lua("""
        local requests = {}
        for i = 1, 12 do requests[i] = { url = url .. "/together", json = { i } } end
        for _, response in ipairs(client:send_all(requests)) do print(response.body) end""")
    assert lines == [f"POST application/json [{i}]" for i in range(1, 13)]
    assert server.most_inside == 4


def test_bodies(lua, tmp_path):
    (tmp_path / "body").write_bytes(b"x\0y" * 500_000)
    assert lua(r"""
        print(client:send({ url = url, method = "PUT", file = "body" }).body == "PUT None " .. ("x\0y"):rep(5e5))
        print(client:send({ url = url, body = "a\0b" }).body == "POST None a\0b")
        print(client:send({ url = url }).body)
        print(client:send({ url = url, file = "absent" }).failure:match "can't read.*")""") == [
        "true",
        "true",
        "GET None ",
        "can't read absent: No such file or directory",
    ]


def test_only_transient_failures_are_retried_and_not_for_ever(lua, server):
    assert lua("""
        local requests = {}
        for i, path in ipairs { "/flaky", "/busy", "/denied", "/moved" } do
          requests[i] = { url = url .. path, retries = 2 }
        end
        for _, response in ipairs(client:send_all(requests)) do print(response.status) end""") == [
        "200",
        "503",
        "401",
        "307",
    ]
    assert server.hits == {"/flaky": 3, "/busy": 3, "/denied": 1, "/moved": 1}


def test_failures_name_their_cause_and_no_secret(lua, server):
    denied, large, slow = lua("""
        print(client:send({ url = url .. "/denied?key=hidden", token = "s3cret.+" }).failure)
        print(client:send({ url = url, body = ("x"):rep(1000), max_reply_bytes = 100 }).failure)
        print(client:send({ url = url .. "/hang", timeout = 0.05 }).timed_out)""")
    assert denied == f"GET {server.url}/denied: HTTP status 401: bad [2J Bearer ***"
    assert large == f"POST {server.url}: the reply is over 100 bytes"
    assert slow == "true"


def test_loopback_skips_the_proxy(lua):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        env = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
        env["http_proxy"] = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        assert lua("print(client:send({ url = url }).status)", env) == ["200"]


def test_transfers_go_on_while_lua_is_busy(lua):
    """The fifth request can only start once an earlier one has ended."""
    assert lua("""
        local ended = 0
        for _ = 1, 5 do client:start({ url = url .. "/mark" }, function() ended = ended + 1 end) end
        os.execute "until [ -e mark ]; do sleep 0.01; done"
        client:cancel(client:start({ url = url .. "/hang" }, error))
        client:wait()
        print(ended)""") == ["5"]


def test_ctrl_c_ends_a_wait(qhost, server):
    code = server.prelude + "client:send { url = url .. '/hang', timeout = 1000 }"
    with subprocess.Popen([qhost, "-e", code], stderr=subprocess.PIPE, text=True) as process:
        assert server.is_hanging.wait(60)
        process.send_signal(signal.SIGINT)
        assert "interrupted" in process.communicate(timeout=60)[1]
