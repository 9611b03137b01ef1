"""Remote rollouts against mocks of SGLang and vLLM: what is sent, and what comes back."""

import pytest
from mock_rollout import ProcessedVllm, SGLang, Vllm
from test_sharding import needs_mpi

pytest_plugins = ["rollout_fixtures"]
every_kind = pytest.mark.parametrize("kind", [SGLang, Vllm, ProcessedVllm])
both_apis = pytest.mark.parametrize("kind", [SGLang, Vllm])


@every_kind
def test_log_probs_are_the_trainers_under_every_option(client, start, kind):
    result = client(
        [start(kind)],
        "rollout_max_gap=1e-4",
        lua="""
        train()
        for _, o in ipairs {
          {}, { temperature = 0.6 }, { temperature = 1.4, top_p = 0.8 }, { top_k = 5 }, { top_p = 0 },
          { temperature = 0 }, { temperature = 0.5, top_k = 1 }, { allowed = { 3, 40, 66 }, temperature = 1.4 },
        } do
          o.n, o.max_tokens = 2, 3
          for _, s in ipairs(policy:sample({ { 7, 8 } }, o)[1]) do show(gap(s)) end
        end""",
    )
    assert len(result.shown) == 16 and max(result.shown) < 1e-4
    assert ("processed_logprobs" in result.stderr) == (kind is Vllm)


@both_apis
def test_sequences_are_as_in_process(client, start, kind):
    """Greedy samples can be compared whole. The stops are taken from one, so each is met."""
    lua = """
        local prompts = { model.tokenizer:encode "ab", model.tokenizer:encode "c" }
        local allowed = model.tokenizer:encode "abcdefghijklmnop"
        local free = model:sample(prompts, { temperature = 0, max_tokens = 5, allowed = allowed })[1][1]
        for _, o in ipairs {
          {}, { stop = free.text:sub(2, 3) }, { stop = free.text }, { stop = free.tokens[4], ignore_eos = true },
          { stop = { "v", "w", "x", "y", "z", free.text:sub(1, 2) } },
        } do
          o.temperature, o.max_tokens, o.n, o.allowed = 0, 5, 2, allowed
          local groups = policy:sample(prompts, o)
          for _, group in ipairs(groups) do
            for _, s in ipairs(group) do
              s.sample_logp, s.accepted_drafts = { #s.sample_logp, gap(s) < 1e-4 }, nil
            end
          end
          show(groups)
        end"""
    model = "builtin:glm-mini"
    remote = client([start(kind, model)], lua=lua, model=model).shown
    assert remote == client([], lua=lua, model=model).shown
    assert [groups[0][0]["finish"] for groups in remote] == ["length"] + ["stop"] * 4


def test_a_seed_repeats_and_requests_are_spread_with_ids_of_one_width(client, start):
    servers = [start(SGLang), start(ProcessedVllm)]
    lua = "for _ = 1, 2 do show(policy:sample({ { 7 }, { 7 } }, { n = 6, max_tokens = 2 })) end"
    first, again = client(servers, lua=lua).shown, client(servers, lua=lua).shown
    assert first == again and first[0] != first[1] and first[0][0] != first[0][1]
    ids = [body["rid"] for _, body in servers[0].generations()]
    assert len(set(ids)) == len(ids) == 24 and len(set(map(len, ids))) == 1


def test_an_adapter_is_published_only_when_it_has_changed(client, start, tmp_path):
    server = start(SGLang)
    lua = "for _ = 1, 2 do train(); train(); policy:sample({ { 7 } }, { max_tokens = 1 }); policy:sample({ { 8 } }, { max_tokens = 1 }) end"
    client([server], "rollout_folder=shared", lua=lua)
    loads = server.bodies("/load_lora_adapter")
    assert [body["lora_path"] for body in loads] == [
        str(tmp_path / "shared" / body["lora_name"]) for body in loads
    ]
    assert len(loads) == 2 and not server.loaded and not list((tmp_path / "shared").iterdir())


def test_a_policy_may_stay_local_or_name_its_servers(client, start):
    server = start(SGLang)
    client([server], lua="model:lora({ rank = 2, rollout = false }):sample({ { 7 } }, { max_tokens = 1 })")
    assert not server.generations()
    client(
        [],
        lua=f"model:lora({{ rank = 2, rollout = '{server.url}/' }}):sample({{ {{ 7 }} }}, {{ max_tokens = 1 }})",
    )
    assert len(server.generations()) == 1


@every_kind
def test_pitfall_1_a_server_that_samples_the_base_stops_the_run_before_the_update(
    client, start, kind, tmp_path
):
    good, bad = start(kind), start(kind, ignores_adapters=True)
    result = client([good, bad], status=1)
    assert f"the server {bad.url} isn't sampling this policy" in result.stderr
    assert (tmp_path / "updated1").exists() and not (
        tmp_path / "updated2"
    ).exists()  # a new adapter is the base


def test_pitfall_1_is_caught_in_later_turns_and_where_the_trainer_scores(client, start, tmp_path):
    server = start(SGLang)

    def spoil(path, reply):
        if path == "/generate" and reply["meta_info"]["prompt_tokens"] > 1:
            reply["meta_info"]["output_token_logprobs"][0][0] -= 1

    server.after = spoil
    assert "isn't sampling this policy" in client([server], status=1).stderr
    assert (tmp_path / "updating1").exists() and not (tmp_path / "updated1").exists()
    lua = "train(); policy:sample({ { 7 } }, { temperature = 0.6, max_tokens = 1 })"
    assert (
        "isn't sampling this policy" in client([start(Vllm, ignores_adapters=True)], lua=lua, status=1).stderr
    )


@both_apis
def test_pitfall_2_every_turn_names_the_current_adapter(client, start, kind):
    server = start(kind)

    def require_latest(path, body):
        if (
            path == server.GENERATE
            and body.get(server.ADAPTER) != server.bodies("/load_lora_adapter")[-1]["lora_name"]
        ):
            raise server.value_error("not the current adapter")

    server.before = require_latest
    result = client([server])
    assert max(result.column("logp_gap") + result.column("rollout_gap")) < 1e-5
    assert result.column("staleness") == result.column("rollout_failures") == [0, 0, 0]
    assert len({name for name, _ in server.generations()}) == 3 and not server.loaded


def test_pitfall_3_no_name_is_used_twice_across_runs_resumes_and_roll_backs(client, start, tmp_path):
    """The mock keeps a name's first weights for ever."""
    server = start(SGLang)
    client([server], "out=other", "steps=2")
    client([server], "save_every=1", "crash_at=2", status=3)
    assert len(server.loaded) == 1
    result = client([server], "save_every=1", "roll_back_at=2")
    names = [body["lora_name"] for body in server.bodies("/load_lora_adapter")]
    assert len(set(names)) == len(names) == 6 and max(result.column("logp_gap")) < 1e-5
    assert not server.loaded and not (tmp_path / "run/published").exists()  # the crash's adapter went too


def test_pitfall_4_an_unload_that_hangs_times_out_and_is_named(client, start):
    server = start(SGLang)
    lua = """
        policy:sample({ { 7 } }, { n = 3, max_tokens = 1 })
        train()
        local fleet = policy._rollouts.fleet
        fleet.link.timeout = 0.1 -- for the unload alone, since a busy machine may be slow with the rest
        policy._rollouts.versions:acquire()
        fleet.link.timeout = 600
        fleet:wait_for(function(server) return not server:is_unloading() end)
        show(gap(policy:sample({ { 7 } }, { max_tokens = 1 })[1][1]) < 1e-5)"""

    def hang(path, body):
        if path == "/unload_lora_adapter" and body["lora_name"].endswith("1"):
            server.wait_until(lambda: False)

    server.before = hang
    result = client([server], lua=lua)
    assert f"wasn't unloaded: POST {server.url}/unload_lora_adapter: " in result.stderr
    assert "timed out" in result.stderr and result.shown == [True]
    assert {body["sampling_params"]["n"] for _, body in server.generations()} == {1}


@both_apis
def test_routes_are_replayed(client, start, kind):
    """The mock's routes are random, so its log-probs are the trainer's only under them."""
    server = start(kind, returns_routes=True)
    assert max(client([server], "rollout_routes=true", "steps=2").column("logp_gap")) < 1e-5
    assert "isn't sampling this policy" in client([server], "out=unreplayed", status=1).stderr
    missing = client([start(kind)], "out=missing", "rollout_routes=true", "rollout_retries=0", status=1)
    assert "--enable-return-routed-experts" in missing.stderr


@needs_mpi
def test_several_ranks(client, start):
    flags = ["--ranks", "2", "--parallel", "ep=2"]
    result = client(
        [start(SGLang, returns_routes=True)], "rollout_routes=true", "rollout_async=true", flags=flags
    )
    assert result.column("staleness") == [0, 1, 1] and result.column("logp_gap")[0] < 1e-5


def test_the_key_is_sent_and_never_shown(client, start):
    server, lua = start(Vllm, key="s3cret"), "policy:sample({ { 7 } }, { max_tokens = 1 })"
    client([server], lua=lua, key="s3cret")
    assert "HTTP status 401: Unauthorized; set QHOST_API_KEY" in client([server], lua=lua, status=1).stderr

    def echo(path, _):
        if path == server.GENERATE:
            raise server.value_error("bad s3cret\x1b[2J")

    server.before = echo
    assert "HTTP status 400: bad *** [2J\n" in client([server], lua=lua, key="s3cret", status=1).stderr


def test_the_kind_can_be_forced(client, start):
    server, lua = start(SGLang), "policy:sample({ { 7 } }, { max_tokens = 1 })"
    server.ROUTES = {route: act for route, act in SGLang.ROUTES.items() if route[0] == "POST"}
    assert "rollout_api= says which" in client([server], lua=lua, status=1).stderr
    client([server], "rollout_api=sglang", lua=lua)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("rollout=localhost", 'expected http://host:port[,...], got "localhost"'),
        ("rollout=http://me:pw@localhost", "can't hold a password"),
        ("rollout_async=true", "rollout_async=true has no effect without rollout="),
    ],
)
def test_mistaken_settings(client, setting, message):
    assert message in client([], setting, status=2).stderr


def test_bad_requests_are_named_as_in_process(client, start):
    lua = """
        for _, call in ipairs {
          { { {} } }, { { { 67 } } }, { { 3 } }, { { { 3 } }, { allowed = {} } }, { { { 3 } }, { stop = 1.5 } },
          { { { 3 } }, { allowed = { -1 } } }, { { { 3 } }, { tempreature = 1 } }, { {} },
        } do
          show((select(2, pcall(policy.sample, policy, unpack(call)))))
        end"""
    assert client([start(SGLang)], lua=lua).shown == client([], lua=lua).shown
