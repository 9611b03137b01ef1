"""qhost attach: a REPL inside a running job."""

import json
import os
import re
import signal
import socket
import stat
import subprocess
import time

import pytest
from conftest import ROOT
from terminal import CTRL_C, CTRL_D

RECIPE = """
local q = require "qhost"
local cfg = q.config { out = "run", seed = 1, steps = 1e6, lr = 1e-3, entropy_bonus = false, group_size = 2 }
local model = q.load "builtin:glm-mini"
local policy = model:lora { rank = 2, targets = "o_proj" }
local run = q.run(policy, cfg)
local rng, cursor = run:keep("rng", q.random.new(1)), run:keep("cursor", { at = 0 })
local SCALE, weights = 1, { 1 }

local function reward(sequence) return SCALE * sequence.tokens[3] end

local function draw()
  cursor.at = cursor.at + 1
  local prompt = { rng:integer(1, 99), math.random(99) + cursor.at % 7 }
  return policy:sample({ prompt }, { n = cfg.group_size, max_tokens = 2, ignore_eos = true })[1]
end

for _ in run:steps(cfg.steps) do
  local group = draw()
  for _, sequence in ipairs(group) do
    sequence.reward = reward(sequence) + 0
  end
  local stats = policy:backward(group, function(t)
    return { policy = -(t.logp * t.reward):sum(), entropy = -run:value "entropy_bonus" * t.entropy:sum() }
  end)
  run:log(stats, policy:step { lr = run:value "lr" }, { reward = group[1].reward, weights = #weights })
  require("qhost.native.socket").wait({}, 0.01)
end
run:finish {}
"""


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Job:
    def __init__(self, qhost, folder):
        self.qhost, self.folder, self.out, self.process = qhost, folder, "run", None
        (folder / "r.lua").write_text(RECIPE)

    def start(self, *arguments, recipe="r.lua"):
        """Returns once it has done a step."""
        done = max(self.metrics(), default=0)
        with open(self.folder / "log", "w") as log:
            command = [self.qhost, "--device", "cpu", recipe, f"out={self.out}", *arguments]
            environment = {**os.environ, "OMP_NUM_THREADS": "1"}
            self.process = subprocess.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=log)
        self.reach(done + 1)
        return self

    def log(self):
        return (self.folder / "log").read_text()

    def metrics(self):
        path = self.folder / self.out / "metrics.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return {line["step"]: line for line in map(json.loads, lines)}

    def reach(self, step):
        until(lambda: step in self.metrics() or self.process.poll() is not None)
        assert step in self.metrics(), self.log()
        return self.metrics()[step]

    def goes_on(self):
        return self.reach(max(self.metrics()) + 2)

    def attach(self, typed):
        command = [self.qhost, "attach", self.out]
        return subprocess.run(
            command, cwd=self.folder, input=typed, capture_output=True, text=True, timeout=120
        )

    def change(self, typed):
        """Returns the first step that sees it."""
        result = self.attach(typed)
        assert result.returncode == 0, result.stderr
        return last_step(result.stdout) + 1

    def stop(self):
        last = self.change("stop()") - 1
        assert self.process.wait(120) == 0, self.log()
        return last

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


def last_step(text):
    return int(re.findall(r"after step (\d+)", text)[-1])


def results(metrics, last):
    names = ("loss", "grad_norm", "reward", "entropy_bonus", "lr", "weights")
    return [[metrics[step][name] for name in names] for step in range(1, last + 1)]


@pytest.fixture
def job(qhost, tmp_path):
    started = Job(qhost, tmp_path)
    yield started
    started.kill()


def test_the_entropy_bonus_of_the_main_job_changes_and_survives_a_resume(job, terminal):
    recipe = ROOT / "recipes/grpo_dapo.lua"
    small = ("steps=100000", "warm_steps=0", "rank=2", "groups=1", "group_size=2", "entropy_bonus=0.001")
    job.start(*small, recipe=recipe)
    repl = terminal("attach", "run")
    repl.prompt()
    step = last_step(repl.enter("cfg.entropy_bonus = 0.05")) + 1
    assert job.reach(step)["entropy_bonus"] == 0.05 and job.reach(step - 1)["entropy_bonus"] == 0.001
    after = job.reach(step)
    assert after["terms"]["entropy"] == pytest.approx(-0.05 * after["entropy"])
    repl.send(CTRL_D)
    assert repl.wait() == 0

    job.goes_on()
    job.process.terminate()
    job.process.wait(120)
    assert job.start(*small, recipe=recipe).goes_on()["entropy_bonus"] == 0.05


@pytest.mark.parametrize("ranks", ["1", "2"])
def test_looking_and_mistakes_leave_the_result_as_it_was(job, terminal, run_qhost, ranks):
    job.start("--ranks", ranks)
    repl = terminal("attach", "run")
    repl.prompt()
    assert "paused" in repl.enter("pause()")
    assert repl.enter("cfg.group_s\t, SCA\t, metrics(1).step") == "2\t1\t1\n"
    assert "max_grad_norm" in repl.enter("help(policy.step)")
    assert "function" not in repl.enter("policy")
    assert repl.enter("for i = 1, 2 do") == ">"
    assert repl.enter("print(i, '\\27[2J') end") == "1\t\\027[2J\n2\t\\027[2J\n"
    sample = "policy:sample({ { 1 } }, { max_tokens = 12 })[1][1].tokens"
    assert repl.enter(sample) != repl.enter(sample)
    assert "put back cursor.at" in repl.enter("local group = draw()")
    assert repl.enter("#group") == "2\n"
    assert "going on" in repl.enter("continue()")
    for typed, message in {
        "cfg.entropy_bonsu = 1": "did you mean 'entropy_bonus'?",
        "entropy_bonus = 1": "write cfg.entropy_bonus",
        "cfg.entropy_bonus = 'high'": "is no schedule",
        "cfg.lr = function() end": "is no schedule",
        "cfg.lr = 0 / 0": "can't be NaN",
        "cfg.lr = nil": "can't become nil",
        "cfg.group_size = '4'": "is a number",
        "cfg.seed = 2": "only when the run starts",
        "reward = 1": "is a function",
        "policy = {}": "can't be replaced",
        "SCALE, cfg.lr = 5, 1; stop(); error 'halfway'": "halfway",
        "policy:step { lr = 1 }": "the recipe's to call",
        "model:close()": "the recipe's to call",
        "os.exit(1)": "would end the run",
        "io.read()": "keyboard",
        "local function f() return 1 + f() end f()": "stack overflow",
        "rewrad()": "did you mean 'reward'?",
        "function rewrad() end": "the recipe has no such function",
        "x = = 1": "unexpected symbol",
    }.items():
        assert message in repl.enter(typed), typed
    for endless in ("while true do end", "while true do pcall(draw) end", "policy:sample({ { 1 } }, long)"):
        repl.enter("long = { n = 4000, max_tokens = 200, ignore_eos = true }")
        repl.send(f"cfg.lr = 1 print('run' .. 'ning') {endless}\r")
        repl.expect("running")
        repl.send(CTRL_C)
        assert "interrupted" in repl.prompt()
        assert repl.enter("cfg.lr") == "0.001\n"
    job.goes_on()
    last = job.stop()

    assert (
        run_qhost("--device", "cpu", "--ranks", ranks, "r.lua", "out=alone", f"steps={last}").returncode == 0
    )
    adapters = [
        (job.folder / out / "adapter/adapter_model.safetensors").read_bytes() for out in ("run", "alone")
    ]
    assert adapters[0] == adapters[1]
    assert not {"attach.jsonl", "attach.sock"} & set(os.listdir(job.folder / "run"))


def test_changes_come_again_at_their_steps_after_sigkill(job):
    job.start()
    job.change("cfg.lr = cfg.lr / 2")
    job.change(
        "bonus = 1000\nlocal function lift(x) return x + bonus end\nfunction reward(s) return lift(SCALE) end"
    )
    job.change("cursor.at = -3")  # which it never is already
    job.goes_on()
    job.change("checkpoint()")
    for typed in (
        "cfg.lr = cfg.lr / 2",
        "SCALE = 3",
        "bonus = 2000",
        "seen = draw()\ncfg.entropy_bonus = function(step) return 1 / step end",
        "table.insert(weights, 5)",
    ):
        job.goes_on()
        step = job.change(typed)
    last = job.reach(step + 1)
    assert (last["lr"], last["reward"], last["weights"]) == (0.00025, 2003, 2)
    assert last["entropy_bonus"] == 1 / (step + 1)
    job.kill()
    before = job.metrics()
    with open(job.folder / "run/attach.jsonl", "a") as journal:
        journal.write('{"id": 99, "aft')

    job.start()
    assert results(job.metrics(), step + 1) == results(before, step + 1)
    assert "attach.jsonl:9 is damaged" in job.log()
    assert "draw" not in (job.folder / "run/attach.jsonl").read_text()
    assert job.attach("changes()").stdout.count("after step") == 8

    job.change("cfg.lr = 0.004")
    job.goes_on()
    job.stop()
    assert job.start("lr=0.002").goes_on()["lr"] == 0.002  # what is given anew wins


@pytest.mark.parametrize(
    "typed",
    [
        "cfg.group_size = -1",
        "function reward() end",
        "function reward() os.exit(3) end",
        "local old, later = reward, metrics().step + 3\n"
        "function reward(s) assert(metrics().step < later) return old(s) end",
    ],
)
def test_a_change_that_breaks_a_step_is_withdrawn(job, run_qhost, typed):
    step = job.start().change(typed)
    job.reach(step + 6)
    assert "starts again without the change" in job.log()
    last = job.stop()
    during = job.metrics()
    job.out = "alone"
    assert run_qhost("--device", "cpu", "r.lua", "out=alone", f"steps={last}").returncode == 0
    assert results(during, last) == results(job.metrics(), last)


def test_a_change_to_what_a_newer_recipe_lacks_is_warned_of(job):
    job.start().change("function reward() return 7 end")
    job.stop()
    (job.folder / "r.lua").write_text(RECIPE.replace("reward(sequence)", "earned(sequence)"))
    assert "the recipe no longer has 'reward'" in job.start().log()


def test_a_term_of_a_composed_reward_is_replaced(job):
    composed = """local judge = q.reward.new { size = function() return 1 end }
    local function reward(sequence) return judge:score({ { sequence } })[1][1].reward end --"""
    (job.folder / "r.lua").write_text(RECIPE.replace("local function reward(sequence)", composed))
    step = job.start().change("judge.terms[1].weight = 3")
    assert job.reach(step)["reward"] == 3
    step = job.change("judge = q.reward.new { size = function() return 5 end }")
    assert job.reach(step)["reward"] == 5
    job.stop()
    assert job.start().goes_on()["reward"] == 5
    job.change("n = 0\njudge.terms[1].score = function() n = n + 1 return n < 6 and 7 or error 'late' end")
    until(lambda: "starts again without the change" in job.log())
    assert job.goes_on()["reward"] == 5


def test_dead_stalled_and_confused_clients_dont_hold_the_run(job, terminal, monkeypatch):
    job.start()
    monkeypatch.chdir(job.folder / "run")
    for typed, sign in (("pause()", "paused"), ("print('run' .. 'ning') while true do end", "running")):
        repl = terminal("attach", "run")
        repl.prompt()
        repl.send(typed + "\r")
        repl.expect(sign)
        os.kill(repl.pid, signal.SIGKILL)
        job.goes_on()
    flood = b"for i = 1, 1000 do print(('x'):rep(10000)) end"
    for sent in (b"", b"input 100\nhalf", b"\0\xff nonsense\n", b"input %d\n%s" % (len(flood), flood)):
        with socket.socket(socket.AF_UNIX) as client:
            client.connect("attach.sock")
            client.sendall(sent)
            job.goes_on()


def test_a_pause_outlasts_a_detach_and_honours_sigterm(job):
    result = job.start().attach("pause()")
    step = last_step(result.stdout)
    assert "stays paused" in result.stderr
    result = job.attach("error 'first'\nmetrics().step")
    assert (result.returncode, result.stdout) == (1, f"{step}\n")
    job.process.terminate()
    assert job.process.wait(120) == -signal.SIGTERM
    assert f"stopped after step {step}, which is saved" in job.log()
    assert "no job on this machine is running in run" in job.attach("1").stderr


def test_the_socket_is_private_at_any_length_of_path(job):
    job.out = "/".join(["long" * 20] * 3)
    job.start()
    mode = (job.folder / job.out / "attach.sock").stat().st_mode
    assert stat.S_ISSOCK(mode) and stat.S_IMODE(mode) == 0o600
    assert job.attach("1 + 1").stdout == "2\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
def test_another_user_is_dropped_even_if_the_mode_lets_them_in(job, monkeypatch):
    job.start()
    monkeypatch.chdir(job.folder / "run")
    (job.folder / "run/attach.sock").chmod(0o666)
    with socket.socket(socket.AF_UNIX) as client:
        os.seteuid(65534)
        try:
            client.connect("attach.sock")
        finally:
            os.seteuid(0)
        client.settimeout(120)
        assert client.recv(1) == b""


def test_a_run_needs_no_socket(run_qhost, job):
    (job.folder / "run").mkdir()
    (job.folder / "run/attach.sock").write_text("mine")
    result = run_qhost("r.lua", "steps=2")
    assert result.returncode == 0 and result.stderr.count("qhost attach won't work") == 1
    assert (job.folder / "run/attach.sock").read_text() == "mine"
    assert "is not a run's folder" in run_qhost("attach", "nowhere").stderr
