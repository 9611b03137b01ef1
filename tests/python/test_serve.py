"""`qhost serve`: its samples, SGLang's and OpenAI's APIs, and adapters."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from served import MAKE_ADAPTERS, MODEL, events, sample_in_process, serving, wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client on /v1/completions

PROMPT = list(b"A prompt that fills more than two pages of the cache.")
ENDLESS = {"max_new_tokens": 2000, "ignore_eos": True, "n": 8}
SGLANG_NAMES = {"max_tokens": "max_new_tokens", "seed": "sampling_seed", "allowed": "allowed_token_ids"}
CALLS = [
    {"prompt": PROMPT, "options": {"seed": 1, "max_tokens": 12}},
    {"prompt": PROMPT, "options": {"seed": 1, "max_tokens": 12}, "adapter": "a"},
    {"prompt": PROMPT, "options": {"seed": 1, "max_tokens": 12}, "adapter": "b"},
    {"prompt": [7], "options": {"seed": 2, "max_tokens": 40, "n": 3, "temperature": 0.6}, "adapter": "a"},
    {"prompt": PROMPT[:16], "options": {"seed": -3, "max_tokens": 9, "top_p": 0.7, "top_k": 20}},
    {"prompt": [1, 2], "options": {"seed": 4, "max_tokens": 30, "n": 4, "allowed": [97, 98], "stop": "abb"}},
    {"prompt": [1, 2], "options": {"seed": 5, "max_tokens": 9, "n": 2, "allowed": [99, 100, 256]}},
    {"prompt": [3], "options": {"seed": 6, "max_tokens": 5, "temperature": 0}, "adapter": "b"},
]


@pytest.fixture(scope="module")
def adapters(qhost, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    subprocess.run([qhost, "-e", MAKE_ADAPTERS], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def expected(qhost, adapters):
    return sample_in_process(qhost, adapters, CALLS)


@pytest.fixture(scope="module")
def server(qhost, adapters):
    with serving(qhost, "--adapters", adapters, "--adapter", f"a={adapters / 'a'}", "exact=true") as running:
        assert running.load("b")[0] == 200
        yield running


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0) as opened:
        yield opened


def request_for(call, **fields):
    params = {SGLANG_NAMES.get(name, name): value for name, value in call["options"].items()}
    body = {"input_ids": call["prompt"], "sampling_params": params, "return_logprob": True}
    return {**body, "lora_path": call.get("adapter"), **fields}


def assert_same(reply, group):
    for output, sample in zip(reply if isinstance(reply, list) else [reply], group, strict=True):
        meta = output["meta_info"]
        assert output["output_ids"] == sample["tokens"]
        assert meta["output_token_logprobs"] == [
            [logp, token, None] for logp, token in zip(sample["logp"], sample["tokens"], strict=True)
        ]
        assert meta["finish_reason"]["type"] == sample["finish"]
        if max(sample["tokens"]) <= 256:  # the server leaves special tokens out of the text
            assert output["text"] == sample["text"]


def check_calls_at_once(server, expected):
    with ThreadPoolExecutor(2 * len(CALLS)) as pool:
        replies = pool.map(lambda call: server.generate(**request_for(call)), 2 * CALLS)
        for reply, group in zip(replies, 2 * expected, strict=True):
            assert_same(reply, group)


def test_samples_are_the_policys_whatever_else_runs(server, expected):
    assert len({group[0]["logp"][0] for group in expected[:3]}) == 3
    other = {"input_ids": PROMPT, "sampling_params": ENDLESS, "lora_path": "a", "stream": True}
    with server.open("POST", "/generate", other) as response:
        next(events(response))
        check_calls_at_once(server, expected)
    wait_until(server.is_idle)


@pytest.mark.parametrize("layout", ["tp=1,ep=2", "tp=2"])
def test_several_ranks(qhost, adapters, layout):
    flags = ["--device", "cpu", "--ranks", "2", "--parallel", layout]
    with serving(qhost, *flags, "--adapters", adapters, "exact=true") as server:
        assert server.load("a")[0] == server.load("b")[0] == 200
        check_calls_at_once(server, sample_in_process(qhost, adapters, CALLS, *flags))


def test_a_reloaded_name_has_none_of_the_old_cache(server, adapters, expected):
    for version in (1, 2):
        server.upload("policy", adapters / CALLS[version]["adapter"])
        assert server.load("policy")[1]["loaded_adapters"]["policy"] == "policy"
        for _cold_then_warm in range(2):
            assert_same(server.generate(**request_for(CALLS[version], lora_path="policy")), expected[version])
        assert server.load("policy")[0] == 400
        assert server.post("/unload_lora_adapter", lora_name="policy")[1]["success"]
        assert server.post("/generate", **request_for(CALLS[version], lora_path="policy"))[0] == 400
    assert sorted(path.name for path in adapters.iterdir()) == ["a", "b"]


def test_a_request_outlives_loads_and_its_adapters_unloading(server):
    params = {"max_new_tokens": 150, "ignore_eos": True, "sampling_seed": 1, "n": 2}
    body = {"input_ids": PROMPT, "sampling_params": params, "return_logprob": True}
    alone = [reply["meta_info"]["output_token_logprobs"] for reply in server.generate(**body, lora_path="a")]
    assert server.load("old", "a")[0] == 200
    with server.open("POST", "/generate", {**body, "lora_path": "old", "stream": True}) as response:
        stream = events(response)
        first = next(stream)
        assert server.post("/unload_lora_adapter", lora_name="old")[0] == 200
        assert server.load("old", "b")[0] == 200
        last = {event["index"]: event["meta_info"]["output_token_logprobs"] for event in (first, *stream)}
    assert [last[0], last[1]] == alone
    assert server.post("/unload_lora_adapter", lora_name="old")[0] == 200


def test_a_broken_adapter_fails_only_its_own_requests(server, adapters, expected):
    tensors = (adapters / "a/adapter_model.safetensors").read_bytes()
    start = 8 + int.from_bytes(tensors[:8], "little")
    server.upload("huge", adapters / "a")
    huge = tensors[:start] + b"\x7e" * (len(tensors) - start)
    assert server.call("PUT", "/adapters/huge/adapter_model.safetensors", huge)[0] == 200
    assert server.load("huge")[0] == 200
    with ThreadPoolExecutor() as pool:
        broken = pool.submit(server.post, "/generate", **request_for(CALLS[3], lora_path="huge"))
        check_calls_at_once(server, expected)
    assert broken.result()[0] == 500 and "aren't finite" in broken.result()[1]["error"]["message"]
    assert server.post("/unload_lora_adapter", lora_name="huge")[0] == 200


def test_a_batch_has_options_for_each_prompt(server, expected):
    bodies = [request_for(call) for call in CALLS]
    batch = {name: [body[name] for body in bodies] for name in bodies[0]}
    assert_same(server.generate(**batch), [sample for group in expected for sample in group])


def test_the_prompts_logprobs(server, expected):
    body = {"input_ids": PROMPT, "lora_path": "a", "return_logprob": True, "logprob_start_len": 2}
    meta = server.generate(**body, sampling_params={"max_new_tokens": 0})["meta_info"]
    scores = [None, *expected[1][0]["score"][3:]]
    assert meta["input_token_logprobs"] == [[s, t, None] for s, t in zip(scores, PROMPT[2:], strict=True)]
    assert meta["finish_reason"] == {"type": "length", "length": 0}


def test_stops_are_named_and_trimmed(server):
    def finish(**params):
        reply = server.generate(text="hi", sampling_params={"allowed_token_ids": [97], **params})
        return reply["text"], reply["meta_info"]["finish_reason"]

    assert finish(stop="aaa") == ("", {"type": "stop", "matched": "aaa"})
    assert finish(stop=["b", "aa"], no_stop_trim=True) == ("aa", {"type": "stop", "matched": "aa"})
    assert finish(stop_token_ids=[97]) == ("", {"type": "stop", "matched": 97})
    assert finish(stop="ab", max_new_tokens=2) == ("aa", {"type": "length", "length": 2})
    special = {"allowed_token_ids": [257], "max_new_tokens": 1}
    assert (finish(**special)[0], finish(**special, skip_special_tokens=False)[0]) == ("", "<|system|>")


def test_requests_without_a_seed_differ(server):
    first, second = server.generate(
        input_ids=[[1], [1]], sampling_params={"max_new_tokens": 16, "ignore_eos": True}
    )
    assert first["output_ids"] != second["output_ids"]


def test_an_abort_matches_by_prefix(server):
    body = {"input_ids": [1], "sampling_params": {**ENDLESS, "n": 256}, "stream": True, "rid": "job-7"}
    with server.open("POST", "/generate", body) as response:
        for rid in ("job-8", ""):
            assert server.post("/abort_request", rid=rid) == (200, "")
        assert not server.is_idle()
        server.post("/abort_request", rid="job-")
        last = {event["index"]: event["meta_info"]["finish_reason"] for event in events(response)}
    assert len(last) == 256 and last[255]["type"] == "abort"
    assert server.is_idle()


def test_information_and_health(server):
    info = server.call("GET", "/get_model_info")[1]
    assert (info["server"], info["vocab_size"], info["model_path"]) == ("qhost", 272, MODEL)
    assert server.call("GET", "/health") == server.call("GET", "/health_generate") == (200, "")
    assert [server.call("GET", path)[0] for path in ("/", "/generate")] == [404, 405]


def test_adapters_load_only_from_their_folder(qhost, adapters, tmp_path):
    inside = tmp_path / "inside"
    for copy in (inside / "own", inside / "linked", tmp_path / "inside-not"):
        shutil.copytree(adapters / "a", copy)
    (inside / "link").symlink_to(adapters / "a")
    (inside / "linked/adapter_config.json").unlink()
    (inside / "linked/adapter_config.json").symlink_to(adapters / "a/adapter_config.json")
    with serving(qhost, "--adapters", inside, "max_adapters=2") as server:
        for path in ("../inside-not", tmp_path / "inside-not", "link", "linked", "missing", "own\0"):
            status, reply = server.load("x", path)
            assert (status, reply["success"]) == (400, False) and "inside the adapters'" in reply[
                "error_message"
            ]
        for name, status in [("..", 400), (".hidden", 400), ("a%20b", 400), ("..%2Fown", 400), ("own", 409)]:
            assert server.call("PUT", f"/adapters/{name}/adapter_config.json", "{}")[0] == status
        assert server.call("PUT", "/adapters/x/../adapter_config.json", "{}")[0] == 404
        server.upload("cut", adapters / "a")
        server.call("PUT", "/adapters/cut/adapter_model.safetensors", b"cut short")
        assert "adapter_model.safetensors" in server.load("cut")[1]["error_message"]
        assert server.load("one", "own")[0] == server.load("two", inside / "own")[0] == 200
        assert "max_adapters" in server.load("three", "own")[1]["error_message"]
        assert server.post("/unload_lora_adapter", lora_name="one")[1]["loaded_adapters"] == {
            "two": str(inside / "own")
        }
        for name in range(20):
            server.call("PUT", f"/adapters/{name}/adapter_config.json", "{}")
        assert len(list(inside.glob(".uploads-*/*"))) == 6
    assert sorted(path.name for path in inside.iterdir()) == ["link", "linked", "own"]
    assert len(list((inside / "own").iterdir())) == 2


def test_without_a_folder_only_uploads_load(qhost, adapters, tmp_path):
    with serving(qhost, TMPDIR=str(tmp_path)) as server:
        assert "--adapters" in server.load("a", adapters / "a")[1]["error_message"]
        server.upload("a", adapters / "a")
        assert server.load("a")[0] == 200
        (private,) = tmp_path.glob("qhost-uploads-*")
        assert private.stat().st_mode & 0o777 == 0o700
    assert not private.exists()


def test_openai_models(client):
    assert [model.id for model in client.models.list()] == [MODEL, "a", "b"]
    assert client.models.retrieve("a").id == "a"
    with pytest.raises(openai.NotFoundError, match="no model 'c'"):
        client.completions.create(model="c", prompt="hi")
    with pytest.raises(openai.BadRequestError, match="'frequency_penalty' isn't supported"):
        client.completions.create(model="a", prompt="hi", frequency_penalty=0.5)


def test_openai_completions(client, expected):
    call = {
        "model": "a",
        "prompt": [7],
        "seed": 2,
        "max_tokens": 40,
        "n": 3,
        "temperature": 0.6,
        "logprobs": 1,
    }
    whole = client.completions.create(**call, presence_penalty=0)
    assert [choice.logprobs.token_logprobs for choice in whole.choices] == [s["logp"] for s in expected[3]]
    assert whole.usage.total_tokens == 1 + sum(len(sample["tokens"]) for sample in expected[3])
    chunks = list(client.completions.create(**call, stream=True, stream_options={"include_usage": True}))
    assert chunks.pop().usage == whole.usage
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [p for part in parts for p in part.logprobs.token_logprobs] == choice.logprobs.token_logprobs
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]


def test_openai_chat(client, server):
    messages = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    call = {"model": "b", "messages": messages, "max_completion_tokens": 30, "seed": 2**63 - 1, "n": 2}
    call |= {"stop": "éé", "extra_body": {"allowed_token_ids": list("aé".encode())}}
    whole = client.chat.completions.create(**call)
    with client.chat.completions.stream(**call) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for one, other in zip(whole.choices, streamed.choices, strict=True):
        assert (one.message.role, one.message.content) == ("assistant", other.message.content)
        assert one.finish_reason == other.finish_reason

    reply = client.chat.completions.create(
        model="b", messages=messages, max_tokens=1, seed=1, logprobs=True, top_logprobs=1
    )
    params = {"max_new_tokens": 1, "temperature": 0}
    greedy = server.generate(
        text="<|user|>hi<|assistant|>", sampling_params=params, lora_path="b", return_logprob=True
    )
    (drawn,) = reply.choices[0].logprobs.content
    assert drawn.logprob < drawn.top_logprobs[0].logprob == greedy["meta_info"]["output_token_logprobs"][0][0]
