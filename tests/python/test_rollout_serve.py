"""The default recipe against `qhost serve`. tools/bench/rollouts.py is the long version."""

import json
import os
import subprocess
import time

from conftest import ROOT
from served import Server, serving

SHORT = ["warm_steps=10", "warm_batch_size=32", "rank=4", "groups=2", "group_size=4", "steps=6"]


def test_it_trains_asynchronously_and_outlives_a_server(qhost, tmp_path):
    """The servers give the same samples, so the death must change nothing."""
    env = os.environ | {"QHOST_API_KEY": "key", "TMPDIR": str(tmp_path)}

    def train(out, servers, after_first_step=None):
        urls = ",".join(server.url for server in servers)
        command = [
            qhost,
            ROOT / "recipes/grpo_dapo.lua",
            *SHORT,
            f"out={out}",
            f"rollout={urls}",
            "rollout_async=true",
        ]
        log = tmp_path / out / "metrics.jsonl"
        with subprocess.Popen([*command, "exact=true"], cwd=tmp_path, env=env) as trainer:
            while after_first_step and not (log.exists() and log.read_text()):
                assert trainer.poll() is None
                time.sleep(0.002)
            if after_first_step:
                after_first_step()
        assert trainer.returncode == 0
        lines = [json.loads(line) for line in log.read_text().splitlines()]
        return {name: [line.get(name) for line in lines] for name in lines[0]}

    model = "builtin:glm-mini"
    command = [qhost, "serve", model, "--port", "0", "exact=true"]
    with (
        serving(qhost, "exact=true", model=model, QHOST_API_KEY="key") as steady,
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process,
    ):
        try:
            both = train("both", [steady, Server(process)], process.kill)
        finally:
            process.kill()
        alone = train("alone", [steady])
        assert len(steady.call("GET", "/v1/models", headers={"Authorization": "Bearer key"})[1]["data"]) == 1
    assert both["loss"] == alone["loss"] and both["reward_mean"] == alone["reward_mean"]
    assert both["rollout_servers"][0] == 2 and both["staleness"] == [0, 1, 1, 1, 1, 1]
    assert set(both["rollout_gap"]) <= {0, None} and both["logp_gap"][0] == 0 < both["logp_gap"][1]
