"""`qhost serve`: tool calls, reasoning, and the log-likelihoods that evaluation harnesses ask for."""

import itertools
import json
import os
import shutil
import subprocess

import openai
import pytest
from scripted_model import write_scripted_model
from served import MODEL, sample_in_process, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client on /v1/completions

TOOLS = [
    {"type": "function", "function": {"name": "f", "parameters": {"properties": {"x": {"type": "integer"}}}}}
]
QUESTION = [{"role": "user", "content": "?"}]
TURN = ["<|assistant|>", "<thi", "nk>hm", "</think> So: <tool", "_call>f<arg_key>x</arg_key>"]
TURN += ["<arg_value>7</arg_value></tool_call>", "<|end|>"]


@pytest.fixture(scope="module")
def server(qhost, tmp_path_factory):
    script = {piece: [follower] for piece, follower in itertools.pairwise(TURN)}
    with serving(
        qhost, model=write_scripted_model(qhost, tmp_path_factory.mktemp("model"), script)
    ) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0) as opened:
        yield opened


def chat(messages=QUESTION, **fields):
    return {"model": "default", "messages": messages, "tools": TOOLS, "temperature": 0, **fields}


def prompt_of(server, **fields):
    status, reply = server.post("/v1/chat/completions", **chat(max_tokens=1, return_token_ids=True, **fields))
    assert status == 200, reply
    return bytes(
        min(token, ord("#")) if token > 255 else token for token in reply["choices"][0]["prompt_token_ids"]
    )


def test_a_reply_has_reasoning_content_and_calls(client):
    choice = client.chat.completions.create(**chat()).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning_content, choice.message.content) == (
        "tool_calls",
        "hm",
        "So:",
    )
    assert (call.function.name, json.loads(call.function.arguments)) == ("f", {"x": 7})

    whole = (
        client.chat.completions.create(**chat(extra_body={"separate_reasoning": False})).choices[0].message
    )
    assert whole.content == "<think>hm</think> So:"


def test_a_plain_chat_keeps_its_reasoning_in_the_content(server):
    def message(**fields):
        _, reply = server.post("/v1/chat/completions", **chat(tools=[], max_tokens=3, **fields))
        return reply["choices"][0]["message"]

    assert message() == {"role": "assistant", "content": "<think>hm</think> So: <tool"}
    for asked in (message(separate_reasoning=True), message(reasoning_effort="low")):
        assert (asked["reasoning_content"], asked["content"]) == ("hm", "So: <tool")


def test_a_stream_adds_up_to_the_same(client):
    choices = [chunk.choices[0] for chunk in client.chat.completions.create(**chat(stream=True))]
    assert "".join(getattr(choice.delta, "reasoning_content", "") for choice in choices) == "hm"
    assert "".join(choice.delta.content or "" for choice in choices) == "So:"
    (call,) = [call for choice in choices for call in choice.delta.tool_calls or []]
    assert (call.index, call.function.arguments, choices[-1].finish_reason) == (0, '{"x": 7}', "tool_calls")


def test_a_call_that_is_cut_short_stays_text(client):
    choice = client.chat.completions.create(**chat(max_tokens=4)).choices[0]
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    assert choice.message.content == "So: <tool_call>f<arg_key>x</arg_key>"


def test_a_reply_goes_back_into_the_chat(server, client):
    message = client.chat.completions.create(**chat()).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "8"}
    prompt = prompt_of(server, messages=[*QUESTION, message.model_dump(), result])
    assert prompt.endswith(b'#So:<tool_call>\n{"name": "f", "arguments": {"x": 7}}\n</tool_call>##8#!')


def test_tool_choice_starts_the_call(server):
    named = {"type": "function", "function": {"name": "f"}}
    assert prompt_of(server, tool_choice="required").endswith(b'#<tool_call>\n{"name": "')
    assert prompt_of(server, tool_choice=named).endswith(b'#<tool_call>\n{"name": "f')
    assert prompt_of(server, tool_choice="none", reasoning_effort="low") == b"#?#"
    status, reply = server.post("/v1/chat/completions", **chat(tool_choice={"function": {"name": "g"}}))
    assert (status, reply["error"]["message"]) == (400, "tool_choice: there is no tool 'g'")


@pytest.mark.parametrize("new", [0, 1])
def test_echo_scores_the_prompt_and_names_the_likeliest_tokens(qhost, tmp_path, new):
    ((greedy,),) = sample_in_process(
        qhost, tmp_path, [{"prompt": [65], "options": {"temperature": 0, "max_tokens": 4}}]
    )
    prompts = [[65, *greedy["tokens"], 66], [67, 68]]
    expected = sample_in_process(
        qhost, tmp_path, [{"prompt": p, "options": {"max_tokens": 1}} for p in prompts]
    )
    with serving(qhost) as running, openai.OpenAI(base_url=running.url + "/v1", api_key="none") as client:
        reply = client.completions.create(
            model=MODEL, prompt=prompts, echo=True, logprobs=1, max_tokens=new, temperature=0
        )
    for choice, prompt, (sample,) in zip(reply.choices, prompts, expected, strict=True):
        assert len(choice.logprobs.tokens) == len(prompt) + new
        assert choice.logprobs.token_logprobs[: len(prompt)] == [None, *sample["score"][1:]]
    logprobs = reply.choices[0].logprobs
    pairs = zip(logprobs.token_logprobs[1:6], logprobs.top_logprobs[1:6], strict=True)
    assert [logp == max(top.values()) for logp, top in pairs] == [True] * 4 + [False]
    assert reply.choices[1].text.startswith("CD")


@pytest.mark.skipif(not shutil.which("lm_eval"), reason="needs lm-eval[api] and transformers")
def test_lm_evaluation_harness_gets_the_models_log_likelihoods(qhost, tmp_path):
    documents = [{"question": f"Is {i} odd?", "label": i % 2} for i in range(4)]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(document) + "\n" for document in documents))
    task = {"task": "odd", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "data.jsonl"}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "doc_to_choice": ["no", "yes"]}
    (tmp_path / "odd.yaml").write_text(
        json.dumps({**task, "doc_to_text": "question", "doc_to_target": "label"})
    )
    subprocess.run(
        [qhost, "-e", "require('qhost.tokenizer').write_byte_level 'bytes'"], cwd=tmp_path, check=True
    )
    with serving(qhost) as running:
        arguments = f"model=default,tokenizer=bytes,base_url={running.url}/v1/completions"
        flags = "--model local-completions --tasks odd --include_path . --batch_size 4 --log_samples -o out"
        env = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}
        subprocess.run(
            ["lm_eval", *flags.split(), "--model_args", arguments], cwd=tmp_path, env=env, check=True
        )
    (logged,) = tmp_path.glob("out/**/samples_odd_*.jsonl")
    rows = sorted(map(json.loads, logged.read_text().splitlines()), key=lambda row: row["doc_id"])
    texts = [f"{document['question']} {choice}" for document in documents for choice in ("no", "yes")]
    calls = [{"prompt": list(text.encode()), "options": {"max_tokens": 1}} for text in texts]
    expected = [
        sum(group[0]["score"][len("Is 0 odd?") :]) for group in sample_in_process(qhost, tmp_path, calls)
    ]
    assert [float(response[0]) for row in rows for response in row["filtered_resps"]] == pytest.approx(
        expected
    )
