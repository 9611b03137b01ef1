"""q.reward.http against a server whose behaviour each completion chooses."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

REPLIES = {"null": b'{"reward": null}', "html": b"<html>\x1b[2J", "huge": b"1e999", "bare": b"0.5"}


class Judge(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append((asked, self.headers["Authorization"]))
        word = asked["completion"]
        tries = sum(earlier["completion"] == word for earlier, _ in self.server.asked)
        if word.startswith("meet"):
            self.server.meeting.wait(60)
        if word == "hang":
            self.server.closing.wait()
            return
        body = REPLIES.get(word, json.dumps({"reward": len(word)}).encode())
        self.send_response(503 if word == "down" or (word == "flaky" and tries == 1) else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        server.asked, server.meeting, server.closing = [], threading.Barrier(4), threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def score(run_qhost, server):
    def run(words, options="", term=""):
        return run_qhost(
            "-e",
            f"""local q, group = require "qhost", {{}}
            for word in ("{words}"):gmatch "%S+" do group[#group + 1] = {{ text = word }} end
            local judge = q.reward.http {{ url = "http://127.0.0.1:{server.server_port}/", {options} }}
            local reward = q.reward.new {{ judge = {{ score = judge, {term} }} }}
            reward:score({{ group }}, {{ {{ record = {{ prompt = "Why?", answer = 5 }} }} }})
            for _, sample in ipairs(group) do print(sample.reward) end""",
        )

    return run


def test_the_server_gets_a_prompt_of_any_name(run_qhost, server):
    done = run_qhost(
        "-e",
        f"""local q = require "qhost"
        local asked = q.data.questions(q.load("builtin:glm-mini").tokenizer, {{ {{ Problem = "Why?", solution = "5" }} }})
        q.reward.new(q.reward.terms "http://127.0.0.1:{server.server_port}/"):score({{ {{ {{ text = "a" }} }} }}, asked)""",
    )
    assert done.returncode == 0, done.stderr
    assert server.asked[0][0] == {"prompt": "Why?", "answer": "5", "completion": "a"}


def test_calls_are_concurrent_and_keep_their_order(score, server):
    done = score("meet meet1 meet22 meet333 bare", "token = 'key', retries = 0")
    assert done.stdout.split() == ["4", "5", "6", "7", "0.5"], done.stderr
    assert ({"prompt": "Why?", "answer": 5, "completion": "bare"}, "Bearer key") in server.asked


def test_a_passing_fault_is_retried(score, server):
    assert score("flaky").stdout.split() == ["5"]
    assert len(server.asked) == 2


@pytest.mark.parametrize(
    ("word", "options", "cause"),
    [
        ("down", "retries = 1", "status 503"),
        ("hang", "retries = 0, timeout = 0.2", "timed out"),
        ("null", "", "sent no reward"),
        ("html", "", "sent no reward"),
        ("huge", "", "'judge'"),
    ],
)
def test_a_failure_is_an_error_that_names_the_term(score, word, options, cause):
    done = score(word, options)
    assert (done.returncode, done.stdout) == (1, "")
    assert "term 'judge' failed on sample 1" in done.stderr and cause in done.stderr
    assert "\x1b" not in done.stderr


def test_a_fallback_stands_in_aloud(score):
    done = score("ok down", "retries = 0", "fallback = -1")
    assert done.stdout.split() == ["2", "-1"]
    assert "1 of 2 samples got its fallback" in done.stderr
