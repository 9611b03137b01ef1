"""Downloads from a mock hub, and the cache that huggingface_hub shares."""

import fcntl
import json
import random
import ssl
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from mock_hub import MODEL, MockHub, etag

WEIGHTS = random.Random(1).randbytes(200_000)
FILES = {"config.json": b"{}", "tokenizer.json": b'{"model": 1}', "model.safetensors": WEIGHTS}
WEIGHTS_ETAG = etag("model.safetensors", WEIGHTS)
TOKEN = "hf_mocktoken"


@pytest.fixture
def hub():
    hub = MockHub()
    hub.publish(FILES | {"README.md": b"unread", "pytorch_model.bin": b"unread"})
    yield hub
    hub.close()


@pytest.fixture
def environment(hub, tmp_path):
    return {"HF_ENDPOINT": hub.address(hub.front), "HF_HOME": str(tmp_path / "home")}


@pytest.fixture
def blobs(tmp_path):
    return tmp_path / "home/hub/models--owner--model/blobs"


def download_code(model):
    return f"print(require('qhost.hub').download({json.dumps(model)}))"


@pytest.fixture
def download(run_qhost, environment):
    return lambda model=MODEL, **variables: run_qhost("-e", download_code(model), env=environment | variables)


def snapshot(result):
    assert result.returncode == 0, result.stderr
    return Path(result.stdout.strip())


def contents(result):
    folder = snapshot(result)
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def failure(result):
    assert result.returncode == 1
    return result.stderr


def sharded(*names):
    index = json.dumps({"weight_map": {f"tensor{i}": name for i, name in enumerate(names)}})
    return {"config.json": b"{}", "model.safetensors.index.json": index.encode()}


def test_fetches_what_qhost_reads_once(hub, download):
    assert contents(download()) == FILES
    assert hub.downloads() == set(FILES)
    assert contents(download()) == FILES
    assert hub.downloads() == set()


def test_a_tokenizer_comes_without_the_weights(hub, run_qhost, environment):
    text = {"config.json": b"{}", "tokenizer.json": b"{}", "additional_chat_templates/tool_use.jinja": b"t"}
    hub.publish(FILES | text)
    code = f"print(require('qhost.hub').download('{MODEL}', 'tokenizer'))"
    assert contents(run_qhost("-e", code, env=environment)) == text


def test_shards(hub, download):
    shards = {"a 1#.safetensors": b"one", "more/b.safetensors": b"two"}
    files = sharded(*shards, *shards) | shards
    hub.publish(files | {"unlisted.safetensors": b"unread"})
    assert contents(download()) == files
    (snapshot(download()) / "more/b.safetensors").resolve().unlink()
    assert "the cache lacks all or part of it" in failure(download(HF_HUB_OFFLINE="1"))
    assert contents(download()) == files


def test_eight_shards_come_side_by_side(hub, download):
    shards = {f"{i}.safetensors": b"%d" % i for i in range(16)}
    hub.publish(sharded(*shards) | shards)
    hub.gate = threading.Barrier(8)
    assert contents(download()) == sharded(*shards) | shards
    assert not hub.gate.broken


def test_equal_shards_do_not_wait_for_each_other_for_ever(hub, download):
    shards = {"a.safetensors": b"same", "b.safetensors": b"same"}
    hub.publish(sharded(*shards) | shards)
    assert contents(download()) == sharded(*shards) | shards


@pytest.mark.parametrize("header", [{"Retry-After": "2"}, {"RateLimit": '"resolvers";r=0;t=2'}])
def test_a_rate_limit_is_waited_out(hub, download, header):
    hub.limits, began = [header], time.monotonic()
    result = download()
    assert contents(result) == FILES and "a pause of 2 s" in result.stderr
    assert time.monotonic() - began > 2


def test_revisions_share_blobs(hub, download):
    download()
    hub.downloads()
    changed = FILES | {"config.json": b'{"new": 1}'}
    commit = hub.publish(changed, "refs/pr/1")
    assert contents(download(f"{MODEL}@refs/pr/1")) == changed
    assert hub.downloads() == {"config.json"}
    assert contents(download(f"{MODEL}@{commit}", HF_HUB_OFFLINE="1")) == changed
    assert contents(download(HF_HUB_OFFLINE="1")) == FILES


def test_renamed_model(download):
    assert contents(download("owner/renamed")) == FILES


def with_huggingface_hub(environment):
    code = (
        f"import huggingface_hub as h\nfor name in {list(FILES)}: print(h.hf_hub_download('{MODEL}', name))"
    )
    variables = environment | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
    return list(
        map(Path, subprocess.check_output([sys.executable, "-c", code], env=variables, text=True).split())
    )


def test_huggingface_hub_reads_our_cache(download, environment):
    folder = snapshot(download())
    assert with_huggingface_hub(environment | {"HF_HUB_OFFLINE": "1"}) == [folder / name for name in FILES]


def test_we_read_its_cache(hub, download, environment):
    folder = with_huggingface_hub(environment)[0].parent
    assert hub.downloads() >= set(FILES)
    assert snapshot(download()) == snapshot(download(HF_HUB_OFFLINE="1")) == folder
    assert hub.downloads() == set()


@pytest.mark.parametrize(
    "variable, below",
    [("HF_HUB_CACHE", ""), ("XDG_CACHE_HOME", "huggingface/hub"), ("HOME", ".cache/huggingface/hub")],
)
def test_where_the_cache_is(download, tmp_path, variable, below):
    assert snapshot(download(HF_HOME="", **{variable: str(tmp_path)})).parents[2] == tmp_path / below


def test_offline_sends_nothing(hub, download):
    assert "HF_HUB_OFFLINE is set" in failure(download(HF_HUB_OFFLINE="true"))
    assert hub.requests == []


def test_cache_serves_when_the_hub_is_down(hub, download):
    download()
    hub.close()
    result = download()
    assert contents(result) == FILES and result.stderr.startswith(f"using the cached {MODEL}: ")
    assert "can't download owner/other: Failed to connect" in failure(download("owner/other"))


def test_a_failed_update_keeps_the_previous_snapshot(hub, download):
    download()
    hub.publish(FILES | {"model.safetensors": b"newer"})
    hub.faults = ["damage"]
    assert "model.safetensors arrived damaged" in failure(download())
    assert contents(download(HF_HUB_OFFLINE="1")) == FILES


def test_resumes_after_faults(hub, download):
    hub.faults = ["cut", "busy", "cut"]
    assert contents(download()) == FILES
    ranges = [headers["Range"] for to_storage, _, _, headers in hub.requests if to_storage]
    assert ranges == [None, "bytes=100000-", "bytes=100000-", "bytes=150000-"]


@pytest.mark.parametrize(
    "left, faults, requests",
    [(WEIGHTS[:999], [], 1), (WEIGHTS[:999], ["ignore range"], 1), (WEIGHTS, [], 1), (b"wrong", [], 2)],
    ids=["part", "part, without ranges", "whole", "damaged"],
)
def test_resumes_an_earlier_run(hub, download, blobs, left, faults, requests):
    blobs.mkdir(parents=True)
    (blobs / f"{WEIGHTS_ETAG}.incomplete").write_bytes(left)
    hub.faults = list(faults)
    assert contents(download()) == FILES
    ranges = [headers["Range"] for to_storage, _, _, headers in hub.requests if to_storage]
    assert ranges[0] == f"bytes={len(left)}-" and len(ranges) == requests


def test_gives_up_on_a_failing_host(hub, download):
    hub.faults = ["busy"] * 3
    assert "model.safetensors: the hub answered with HTTP status 503" in failure(download())


def test_small_files_are_verified_too(hub, download, blobs):
    hub.headers = {"X-Linked-Etag": "0" * 40}
    assert "config.json arrived damaged" in failure(download())
    assert list(blobs.iterdir()) == []


def test_waits_for_another_download(qhost, hub, environment, blobs, tmp_path):
    path = tmp_path / f"home/hub/.locks/models--owner--model/{WEIGHTS_ETAG}.lock"
    path.parent.mkdir(parents=True)
    with path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = subprocess.Popen(
            [qhost, "-e", download_code(MODEL)], env=environment, stderr=subprocess.PIPE
        )
        assert b"waiting for another process" in process.stderr.readline()
        (blobs / WEIGHTS_ETAG).write_bytes(WEIGHTS)
    process.communicate(timeout=30)
    assert process.returncode == 0 and "model.safetensors" not in hub.downloads()


@pytest.mark.parametrize("source", ["variable", "file"])
def test_token_goes_only_to_the_hub(hub, download, tmp_path, source):
    hub.token = TOKEN
    assert "the model is gated (HTTP status 401); set HF_TOKEN" in failure(download())
    hub.requests.clear()
    (tmp_path / "home").mkdir()
    (tmp_path / "home/token").write_text(f"{TOKEN}\r\n" if source == "file" else "hf_stale")
    assert contents(download(HF_TOKEN=TOKEN if source == "variable" else "")) == FILES
    sent = {(to_storage, headers["Authorization"]) for to_storage, _, _, headers in hub.requests}
    assert sent == {(False, f"Bearer {TOKEN}"), (True, None)}


@pytest.mark.parametrize(
    "token, message",
    [("hf_wrong", "check that your token may read it"), ("hf_wrong\nline", "the token has a space")],
)
def test_messages_never_show_the_token(hub, download, token, message):
    hub.token = TOKEN
    said = failure(download(HF_TOKEN=token))
    assert message in said and "hf_wrong" not in said


@pytest.mark.parametrize("name", ["../a.safetensors", "/a.safetensors", "a/../../b.safetensors", "a.py", 7])
def test_shard_names_stay_in_the_snapshot(hub, download, name):
    hub.publish(sharded(name))
    assert "which is not a safetensors file inside the model" in failure(download())
    assert hub.downloads() == set(sharded())


@pytest.mark.parametrize("header", ["X-Repo-Commit", "X-Linked-Etag"])
def test_headers_stay_in_the_cache(hub, download, tmp_path, header):
    hub.headers = {header: "../../elsewhere"}
    assert "has no valid commit and hash" in failure(download())
    assert list(tmp_path.iterdir()) == []


def test_only_http_is_followed(hub, download, tmp_path):
    (tmp_path / "local").write_bytes(WEIGHTS)
    hub.headers = {"Location": (tmp_path / "local").as_uri()}
    assert "an address must start with https:// or http://" in failure(download())


@pytest.mark.parametrize(
    "model, files, message",
    [
        ("owner/other", FILES, "the hub has no such model, or it is private"),
        (f"{MODEL}@v9", FILES, "the model has no such revision"),
        (MODEL, {}, "it has no config.json"),
        (MODEL, {"config.json": b"{}"}, "it has neither model.safetensors nor"),
        (MODEL, sharded(), "has no weight_map"),
        (MODEL, sharded("a.safetensors"), "names a.safetensors, which the hub doesn't have"),
        ("model", FILES, "'model' is not a hub id"),
    ],
)
def test_what_is_missing_is_named(hub, download, model, files, message):
    hub.publish(files)
    assert message in failure(download(model))


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"])
def test_certificates(download, tmp_path, variable):
    request = "req -x509 -newkey ed25519 -nodes -keyout key -out cert -subj /CN=mock -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split()], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    hub = MockHub(tls)
    hub.publish(FILES)
    endpoint = hub.address(hub.front)
    assert contents(download(HF_ENDPOINT=endpoint, **{variable: str(tmp_path / "cert")})) == FILES
    assert "certificate" in download(HF_ENDPOINT=endpoint).stderr
    hub.close()


def test_is_id(run_qhost):
    ids = ["a/b", "zai-org/GLM-5.2", "a/b@v1.0", "a/b@refs/pr/1"]
    others = ["a", "a/b/c", "./a", "../a", "/a", "a/", "a/b@", "a/b@../c", "a--b/c", "a/b c", "builtin:a/b"]
    typed = "".join(f"require('qhost.hub').is_id '{text}'\n" for text in ids + others)
    assert run_qhost(input=typed).stdout.split() == ["true"] * len(ids) + ["false"] * len(others)
