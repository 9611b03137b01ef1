"""Remote rollouts when servers fail."""

import itertools
import threading

import pytest
from mock_rollout import Refusal, SGLang, Vllm

pytest_plugins = ["rollout_fixtures"]
both_apis = pytest.mark.parametrize("kind", [SGLang, Vllm])
SAMPLE = "show(policy:sample({ { 7, 8 } }, { n = 4, max_tokens = 2, ignore_eos = true }))"


def on_generation(server, hook, act, times=None):
    """Has `act(body or reply)` run before or after the first `times` generations, or all."""
    count = itertools.count()

    def run(path, value):
        is_calibration = path == Vllm.GENERATE and server.log[-1][1]["prompt"] == [0]
        if path == server.GENERATE and not is_calibration and (times is None or next(count) < times):
            act(value)

    setattr(server, hook, run)


def raising(refusal):
    def act(_):
        raise refusal

    return act


@both_apis
def test_aborts_and_server_errors_are_retried_and_change_nothing(client, start, kind):
    server = start(kind)
    clean = client([server], lua=SAMPLE).shown
    on_generation(server, "after", server.abort, times=1)
    on_generation(server, "before", raising(server.server_error("scheduler fault")), times=1)
    sent = len(server.generations())
    assert client([server], lua=SAMPLE).shown == clean
    assert len(server.generations()) == 2 * sent + 2


@both_apis
def test_retries_are_bounded(client, start, kind):
    server = start(kind)
    on_generation(server, "after", server.abort)
    assert (
        "the generation ended with 'abort'"
        in client([server], "rollout_retries=1", lua=SAMPLE, status=1).stderr
    )
    assert len(server.generations()) <= 4 * 3 + 2


@pytest.mark.parametrize(
    "refusal",
    [SGLang.value_error("no good"), SGLang.schema_error("no good"), SGLang.server_error("no good", 400)],
    ids=["nested", "string", "flat"],
)
def test_a_refusal_is_quoted_and_not_retried(client, start, refusal):
    server = start(SGLang)
    on_generation(server, "before", raising(refusal))
    assert "/generate: HTTP status 400: no good\n" in client([server], lua=SAMPLE, status=1).stderr
    assert len(server.generations()) <= 4


@both_apis
def test_a_folder_that_the_server_cant_read_is_explained(client, start, kind):
    server = start(kind)
    server.read_adapter = lambda *_: False
    assert "rollout_folder=" in client([server], lua=SAMPLE, status=1).stderr


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("output_token_logprobs", [], "lacks its token ids"),
        ("output_token_logprobs", [[-1, 3, None]] * 3, "has 3 tokens, and at most 2"),
        ("output_token_logprobs", [[-1, 67, None]], "token 1 is 67, but this model's ids are 0 to 66"),
        ("output_token_logprobs", [[-1, 5, None]], "isn't an allowed id"),
        ("output_token_logprobs", [[None, 3, None]], "the log-prob of token 1 is null"),
        ("output_token_logprobs", [[0.5, 3, None]], "the log-prob of token 1 is 0.5"),
        ("output_token_logprobs", [7], "token 1 is false"),
        ("finish_reason", None, "no finish reason"),
        ("prompt_tokens", 1, "read 1 of the prompt's 2 tokens"),
        ("routed_experts", "!!!", "aren't base64"),
        ("routed_experts", "AAAA" * 8, "cover 1 tokens of this model, not 3"),
        ("routed_experts", "AAAA" * 24, "token 1: layer 1 has expert 0 twice"),
        ("text", "x" * 2**21, "the reply is over"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_replies_are_validated(client, start, field, value, message):
    server = start(SGLang, returns_routes=True)
    on_generation(server, "after", lambda reply: reply["meta_info"].update({field: value}))
    lua = "policy:sample({ { 7, 8 } }, { max_tokens = 2, allowed = { 3, 4 } })"
    assert message in client([server], "rollout_retries=0", "rollout_routes=true", lua=lua, status=1).stderr


def test_overload_uses_up_no_retries(client, start):
    """The server takes one request at a time, and holds the first until the others have been turned away."""
    server, slot = start(SGLang), threading.Lock()

    def admit(_):
        if not slot.acquire(blocking=False):
            raise Refusal(429, {"error": {"message": "full"}})
        server.wait_until(lambda: len(server.generations()) >= 4)

    on_generation(server, "before", admit)
    on_generation(server, "after", lambda _: slot.release())
    assert len(client([server], "rollout_retries=2", lua=SAMPLE).shown[0][0]) == 4
    on_generation(server, "before", raising(Refusal(503, "", Retry_After=0)))
    assert "HTTP status 503" in client([server], "rollout_retries=1", lua=SAMPLE, status=1).stderr


def test_a_request_that_hangs_times_out(client, start):
    server = start(SGLang)
    on_generation(server, "before", lambda _: server.wait_until(lambda: False))
    result = client([server], "rollout_retries=0", "rollout_timeout=0.5", lua=SAMPLE, status=1)
    assert "timed out" in result.stderr


def test_no_server(client, start):
    server = start(SGLang)
    server.kill()
    stderr = client([server], "rollout_retries=1", status=1).stderr
    assert f"no server can be used\n  {server.url}: " in stderr


def test_the_run_outlives_a_server_and_takes_it_back(client, start, tmp_path):
    steady, mortal = start(SGLang), start(SGLang)
    alone = client([steady], "out=alone", "steps=6")
    for marker in tmp_path.glob("updat*"):
        marker.unlink()
    died = threading.Lock()

    def die(path, _):
        if path == "/generate" and (tmp_path / "updated1").exists() and died.acquire(blocking=False):
            mortal.kill()

    def revive(path, _):
        if path == "/load_lora_adapter" and (tmp_path / "updated3").exists() and mortal.before is die:
            mortal.before, seen = lambda *_: None, len(mortal.log)
            mortal.start()
            steady.wait_until(lambda: len(mortal.log) > seen)

    mortal.before, steady.before = die, revive
    result = client([steady, mortal], "steps=6")
    assert result.column("loss") == alone.column("loss")
    servers = result.column("rollout_servers")
    assert (servers[0], servers[2], servers[-1]) == (2, 1, 2)
    assert f"{mortal.url} is set aside" in result.stderr and f"{mortal.url} is back" in result.stderr


@both_apis
def test_a_server_that_restarted_unnoticed_gets_the_adapter_again(client, start, kind):
    server = start(kind)
    on_generation(server, "before", lambda _: server.loaded.clear(), times=1)
    client([server], "rollout_requests=1", lua=SAMPLE)
    assert len(server.bodies("/load_lora_adapter")) >= 2
