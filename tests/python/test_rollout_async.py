"""rollout_async=true: the next batch is generated while this one trains."""

from mock_rollout import SGLang, Vllm

pytest_plugins = ["rollout_fixtures"]
ASYNC = "rollout_async=true"


def test_the_trainer_goes_on_while_the_next_batch_is_generated(client, start, tmp_path):
    """The second batch's first turn is answered only after the first backward pass, and the rest after the update."""
    server = start(SGLang)

    def hold(path, _):
        count = len(server.generations())
        if path == "/generate" and count > 12:
            server.wait_until((tmp_path / ("updating1" if count <= 16 else "updated1")).exists)

    server.before = hold
    result = client([server], ASYNC, "steps=4")
    assert result.column("staleness") == [0, 1, 1, 1]
    assert (
        result.column("logp_gap")[0] < 1e-5 and result.column("logp_gap")[1] > 0.1
    )  # stale, and not stopped
    versions = [int(name[-6:]) for name, _ in server.generations()]
    assert versions == [1] * 24 + [2] * 12 + [3] * 12 and not server.loaded


def test_a_resume_is_exact(client, start):
    server = start(Vllm)
    straight = client([server], ASYNC, "out=straight", "steps=6", "save_every=3")
    assert straight.column("staleness") == [0, 1, 1, 0, 1, 1]
    client([server], ASYNC, "steps=6", "save_every=3", "crash_at=5", status=3)
    assert client([server], ASYNC, "steps=6", "save_every=3").column("loss") == straight.column("loss")
    assert client([], "steps=7", "save_every=3").column("step")[-1] == 7  # the settings may change


def test_a_roll_back_drops_the_batch_under_way(client, start):
    result = client([start(SGLang)], ASYNC, "steps=5", "save_every=2", "roll_back_at=3")
    assert result.column("staleness") == [0, 1, 0, 0, 0] and result.column("logp_gap")[3] < 1e-5


def test_pitfall_1_staleness_doesnt_hide_a_server_that_samples_the_base(client, start, tmp_path):
    result = client([start(SGLang, ignores_adapters=True)], ASYNC, status=1)
    assert "isn't sampling this policy" in result.stderr and not (tmp_path / "updated2").exists()


def test_pitfall_8_a_request_preempted_across_an_update_keeps_its_routes(client, start, tmp_path):
    """The mock's routes vary by adapter, so log-probs and routes fit only if both are from the old one."""
    server, aborted = start(SGLang, returns_routes=True), []

    def preempt(path, reply):
        if path == "/generate" and reply["meta_info"]["prompt_tokens"] == 2 and (tmp_path / "armed").exists():
            (tmp_path / "armed").unlink()
            server.wait_until((tmp_path / "updated").exists)
            aborted.append(server.abort(reply))

    server.after = preempt
    lua = """
        train()
        local old, drawn = policy:snapshot(), 0
        local next_batch = q.rl.prefetch(policy, function()
          drawn = drawn + 1
          if drawn == 2 then io.open("armed", "w"):close() end
          local prompts = { { 7, 8 } }
          for i = 2, drawn == 2 and 87 or 1 do prompts[i] = { 9 } end -- the update waits for 256 tokens to check
          return policy:sample(prompts, { max_tokens = 3, allowed = { 3, 4 } })[1][1]
        end)
        next_batch()
        train()
        policy:sample({ { 3 } }, { max_tokens = 1 }) -- publishes the new weights
        io.open("updated", "w"):close()
        local s = next_batch()
        show { unpack(old:score({ s })[1].logp, 3) }
        show { unpack(s.sample_logp, 3) }"""
    scored, sampled = client([server], ASYNC, "rollout_routes=true", lua=lua).shown
    assert aborted and max(abs(a - b) for a, b in zip(scored, sampled, strict=True)) < 1e-5


def test_what_cant_be_asynchronous_says_so(client, start):
    lua = "q.rl.prefetch(policy, function() policy:sample({ { 7 } }, { temperature = 0.6, max_tokens = 1 }) end)()"
    assert (
        "processed_logprobs), and rollout_async needs them"
        in client([start(Vllm)], ASYNC, lua=lua, status=1).stderr
    )
    lua = (
        "for _ in q.run(policy, { out = 'run' }):steps(1) do policy:sample({ { 7 } }, { max_tokens = 1 }) end"
    )
    assert "doesn't draw its batch through q.rl.prefetch" in client([start(Vllm)], ASYNC, lua=lua).stderr
