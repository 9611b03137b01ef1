"""Ids and text agree with Hugging Face's tokenizers."""

import json
import random
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from varied_text import varied_strings

RUN = """
local json = require "qhost.json"
local tokenizer, job, results = require("qhost.tokenizer").load("."), json.read("job.json"), {}
for i, input in ipairs(job.inputs) do
  if job.hex then input = input:gsub("..", function(hex) return string.char(tonumber(hex, 16)) end) end
  results[i] = tokenizer[job.method](tokenizer, input)
end
json.write("results.json", results)
"""

ADDED = [
    AddedToken("<|end|>", special=True),
    AddedToken("<|end|>x", special=True),
    AddedToken("<left>", lstrip=True, normalized=False),
    AddedToken("<right>", rstrip=True, normalized=False),
    AddedToken("word", single_word=True),
    AddedToken("café", normalized=True),
    AddedToken("     ", normalized=True),
]


def split(pattern, behavior="isolated", invert=False):
    return pre_tokenizers.Split(Regex(pattern), behavior, invert)


def words(digits):
    """The split of Llama 3 and GLM-5.2, and with single digits of Qwen3."""
    return (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
O200K = (
    "".join(  # gpt-oss's split, which ends a word where its case changes
        rf"[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
        for letters in (f"{UPPER}*{LOWER}+", f"{UPPER}+{LOWER}*")
    )
    + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
STYLES = {
    "gpt2": {"steps": [GPT2]},
    "prefix space": {"steps": [pre_tokenizers.Digits(), pre_tokenizers.ByteLevel(add_prefix_space=True)]},
    "missing bytes": {"steps": [pre_tokenizers.Digits(individual_digits=True), GPT2], "limit_alphabet": 120},
    "unknown token": {"steps": [GPT2], "limit_alphabet": 120, "model": {"unk_token": "e", "fuse_unk": True}},
    "glm": {"steps": [split(words(r"\p{N}{1,3}")), BYTES], "model": {"ignore_merges": True}},
    "o200k": {"steps": [split(O200K), BYTES], "model": {"ignore_merges": True}},
    "qwen3": {"steps": [split(words(r"\p{N}")), BYTES], "normalizer": normalizers.NFC()},
    "inverted": {"steps": [split(words(r"\p{N}"), "removed", invert=True), BYTES]},
    "empty matches": {"steps": [pre_tokenizers.Split(".", "removed"), split(r"\d*"), BYTES]},
    "deepseek": {
        "steps": [
            split(r"\p{N}{1,3}"),
            split("[一-龥぀-ゟ゠-ヿ]+"),
            split(
                r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s+(?!\S)|\s+"
            ),
            BYTES,
        ],
        "normalizer": normalizers.Sequence([]),
    },
}


def train(steps, normalizer=None, model=None, limit_alphabet=256):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet() if limit_alphabet == 256 else []
    trainer = trainers.BpeTrainer(
        vocab_size=1500, initial_alphabet=alphabet, limit_alphabet=limit_alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(varied_strings(1000, seed=0), trainer)
    tokenizer.add_tokens(ADDED)
    file = json.loads(tokenizer.to_str())
    file["model"].update(model or {})
    del file["model"]["merges"][::7]  # leaves tokens that only ignore_merges reaches
    return file


@pytest.fixture
def call(run_qhost, tmp_path):
    """Calls a method of qhost's tokenizer on each input."""

    def run(file, method, inputs):
        (tmp_path / "tokenizer.json").write_text(json.dumps(file))
        if method == "encode":
            inputs = [(text if isinstance(text, bytes) else text.encode()).hex() for text in inputs]
        (tmp_path / "job.json").write_text(
            json.dumps({"method": method, "inputs": inputs, "hex": method == "encode"})
        )
        result = run_qhost("-e", RUN)
        assert result.returncode == 0, result.stderr
        return json.loads((tmp_path / "results.json").read_text())

    return run


def assert_agreement(call, file, texts):
    reference = Tokenizer.from_str(json.dumps(file))
    for text, ids in zip(texts, call(file, "encode", texts), strict=True):
        assert ids == reference.encode(text, add_special_tokens=False).ids, ascii(text[:200])
    rng, size = random.Random(0), reference.get_vocab_size()
    id_lists = [[rng.randrange(size + 20) for _ in range(12)] for _ in range(2000)]
    for ids, text in zip(id_lists, call(file, "decode", id_lists), strict=True):
        assert text == reference.decode(ids, skip_special_tokens=False), ids


@pytest.mark.parametrize("style", STYLES)
def test_trained_tokenizers(call, style):
    assert_agreement(call, train(**STYLES[style]), varied_strings(2000, seed=1))


def test_merges_written_as_strings(call):
    file = train(**STYLES["gpt2"])
    file["model"]["merges"] = [" ".join(pair) for pair in file["model"]["merges"]]
    assert_agreement(call, file, varied_strings(200, seed=2))


def test_ill_formed_utf8_is_read_as_python_reads_it(call):
    file, rng = train(**STYLES["qwen3"]), random.Random(3)
    blobs = [
        bytes(rng.choices(b"a \x80\x8f\x90\xa0\xbf\xc0\xc2\xe0\xe1\xed\xf0\xf4\xf5", k=8))
        for _ in range(2000)
    ]
    assert call(file, "encode", blobs) == call(
        file, "encode", [blob.decode(errors="replace") for blob in blobs]
    )


def test_a_megabyte_without_spaces(call):
    """Anything quadratic would run for many minutes, and past run_qhost's timeout."""
    texts = [unit * (2**20 // len(unit.encode())) for unit in ["thequick", "\n", "\u0307\u0323"]]
    assert_agreement(call, train(**STYLES["qwen3"]), texts)


def test_masks_follow_text_that_normalizing_shortens(call, tmp_path):
    file = train(**STYLES["qwen3"])
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}\n{{ m.content }}\n<|end|>{% endfor %}{{ 'assistant\n' if add_generation_prompt }}"
    )
    messages = [{"role": "user", "content": "e\u0301" * 9}, {"role": "assistant", "content": "o\u0308"}] * 2
    [sequence] = call(file, "chat", [messages])
    trained = [id for id, weight in zip(sequence["tokens"], sequence["mask"], strict=True) if weight]
    assert call(file, "decode", [trained]) == ["ö\n<|end|>" * 2]


def test_the_built_in_tokenizer(call, run_qhost, tmp_path):
    assert run_qhost("-e", 'require("qhost.tokenizer").write_byte_level(".")').returncode == 0
    assert_agreement(call, json.loads((tmp_path / "tokenizer.json").read_text()), varied_strings(200, seed=4))


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_published_tokenizers(call, model):
    try:
        path = hf_hub_download(model, "tokenizer.json")
    except OSError as error:
        pytest.skip(f"can't download {model}: {error}")
    assert_agreement(call, json.loads(Path(path).read_text()), varied_strings(10_000, seed=5))
