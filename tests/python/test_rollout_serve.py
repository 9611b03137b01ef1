"""The default recipe against `qhost serve`. tools/bench/rollouts.py is the long version."""

import json
import os
import re
import shlex
import subprocess
import sys

from conftest import ROOT
from served import Server, serving

SHORT = ["warm_steps=10", "warm_batch_size=32", "rank=4", "groups=2", "group_size=4", "steps=4"]

KILL_AT_STEP_2 = """
local rl, calls = require("qhost").rl, 0
local reward_stats = rl.reward_stats
function rl.reward_stats(...)
  calls = calls + 1
  if calls == 2 then os.execute "kill -KILL PID" end
  return reward_stats(...)
end"""


def test_it_trains_asynchronously_and_outlives_a_server(qhost, tmp_path):
    """The servers give the same samples, so the death must change nothing."""
    env = os.environ | {"QHOST_API_KEY": "key", "TMPDIR": str(tmp_path)}

    def train(out, servers, doomed=None):
        urls = ",".join(server.url for server in servers)
        command = [
            ROOT / "recipes/grpo_dapo.lua",
            *SHORT,
            f"out={out}",
            f"rollout={urls}",
            "rollout_async=true",
        ]
        log = tmp_path / out / "metrics.jsonl"
        code = KILL_AT_STEP_2.replace("PID", str(doomed.pid)) if doomed else ""
        subprocess.run(
            [qhost, "-e", code, *command, "exact=true"], cwd=tmp_path, env=env, check=True, timeout=600
        )
        lines = [json.loads(line) for line in log.read_text().splitlines()]
        return {name: [line.get(name) for line in lines] for name in lines[0]}

    model = "builtin:glm-mini"
    command = [qhost, "serve", model, "--port", "0", "exact=true"]
    with (
        serving(qhost, "exact=true", model=model, QHOST_API_KEY="key") as steady,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process,
    ):
        try:
            both = train("both", [steady, Server(process)], process)
        finally:
            process.kill()
        alone = train("alone", [steady])
        assert len(steady.call("GET", "/v1/models", headers={"Authorization": "Bearer key"})[1]["data"]) == 1
    assert both["loss"] == alone["loss"] and both["reward_mean"] == alone["reward_mean"]
    assert both["rollout_servers"][0] == 2 > both["rollout_servers"][-1]
    assert both["staleness"] == [0, 2, 2, 2]  # the updates of one step
    assert set(both["rollout_gap"]) <= {0, None} and both["logp_gap"][0] == 0 < both["logp_gap"][1]


def test_pitfalls_5_and_7_through_a_server(qhost):
    with serving(qhost, "exact=true", model=ROOT / "tests/cases/glm_everything/model") as server:
        command = [qhost, "tests/lua/sampled_adapter_test.lua", f"rollout={server.url}"]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_check_of_vllm_runs_with_a_qhost_server_in_its_place(qhost, tmp_path):
    stand_in = shlex.join(["bash", "-c", 'exec "$0" serve "$2" --port "${@: -1}"', str(qhost)])
    command = [sys.executable, ROOT / "tools/check_vllm.py", tmp_path / "out", "--qhost", qhost]
    command += ["--vllm", stand_in, "--models", "qwen3_moe", "--steps", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    results = dict(re.findall(r"qwen3_moe, (\w+): (.*)", done.stdout))
    assert results.pop("server") == "up"
    assert results.pop("grpo_routes").startswith("FAILED") and done.returncode == 1  # it returns none
    assert list(results) == ["grpo", "grpo_async", "attention", "mlp"]
    assert all(text.startswith("gap 0.0") for text in results.values()), results
