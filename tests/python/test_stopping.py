"""Runs that are stopped by signals, errors and a lack of room, and jobs that meet in one folder."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest
from conftest import ROOT
from terminal import CTRL_C
from test_ranks import MPIRUN, start  # noqa: F401
from test_sharding import needs_mpi

CASE = ROOT / "tests/cases/glm_sharded"


def recipe(out="run", steps=4, before_update="", after_update="", evaluation=""):
    """Its three hooks are Lua. The first two run in step 3, which no scheduled checkpoint covers."""
    return f"""
    local policy = q.load("{CASE}/model"):lora {{ rank = 1 }}
    local run = q.run(policy, {{ out = "{out}" }})
    local rng = run:keep("rng", q.random.new(1))
    run:once("nothing", function() end)
    for step in run:steps({steps}) do
      local group = policy:sample({{ {{ rng:integer(2, 50), math.random(50) }} }}, {{ n = 2, max_tokens = 3 }})[1]
      local stats = policy:backward(group, function(t) return -t.logp:mean() end)
      if step == 3 then {before_update} end
      run:log(stats, policy:step {{ lr = 0.01 }})
      if step == 3 then {after_update} end
    end
    {evaluation}
    run:finish {{}}
    """


WAIT = 'print "ready" io.read()'
LOG = 'run:log { note = ("x"):rep(5000) }'  # more than its file's last page holds
AWAIT_SIGNAL = 'print "ready" repeat until require("qhost.native.interrupt").pending_stop()'


@pytest.fixture
def resumes(start, tmp_path):  # noqa: F811
    """Checks that the run goes on after a step, to an unbroken run's end."""

    def outcome(out):
        lines = (tmp_path / out / "metrics.jsonl").read_text().splitlines()
        adapter = (tmp_path / out / "adapter/adapter_model.safetensors").read_bytes()
        return [(step["step"], step["loss"]) for step in map(json.loads, lines)], adapter

    def check(step):
        assert not (tmp_path / "run/summary.json").exists()
        assert f"resuming run after step {step}\n" in start(recipe()).finish()[2]
        assert start(recipe("unbroken")).finish()[0] == 0
        assert outcome("run") == outcome("unbroken")

    return check


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP], ids=lambda n: n.name
)
def test_a_signal_lets_the_step_end_and_saves_it(start, resumes, number):  # noqa: F811
    job = start(recipe(before_update=WAIT, evaluation='print "evaluated"')).ready()
    job.process.send_signal(number)
    assert "nothing" in job.process.stderr.readline() and "safe point" in job.process.stderr.readline()
    status, output, errors = job.finish("\n")
    assert (status, output) == (-number, "")
    assert f"{number.name}: stopped after step 3" in errors
    resumes(3)


HANGS = {
    "loop": "while true do pcall(error) end",
    "loaded loop": 'jit.on() loadstring "local i = 0 while i >= 0 do i = (i + 1) % 7 end"()',
    "read": "io.read()",
    "command": 'io.popen("exec sleep 99"):close()',
}


@pytest.mark.parametrize("hang", HANGS)
def test_a_second_ctrl_c_saves_the_steps_before_the_one_that_hangs(start, resumes, hang):  # noqa: F811
    job = start(recipe(before_update=f'{AWAIT_SIGNAL} print "ready" {HANGS[hang]}')).ready()
    job.process.send_signal(signal.SIGINT)
    job.ready()
    if "loop" in hang:
        job.await_work()
    job.process.send_signal(signal.SIGINT)
    assert job.process.wait(30) == -signal.SIGINT
    assert "step 2 is saved" in job.finish()[2]
    resumes(2)


def test_a_stop_that_a_native_call_holds_up_says_so(start):  # noqa: F811
    hang = 'string.find(("a"):rep(200), ("a*"):rep(20) .. "b")'
    job = start(recipe(before_update=f'{AWAIT_SIGNAL} print "ready" {hang}')).ready()
    job.process.send_signal(signal.SIGINT)
    job.ready().await_work().process.send_signal(signal.SIGINT)
    assert any("still inside one native call" in line for line in job.process.stderr)
    job.process.send_signal(signal.SIGINT)
    assert job.finish()[0] == -signal.SIGINT


def test_sigterm_gives_up_on_a_step_that_hangs(start, resumes):  # noqa: F811
    job = start(recipe(before_update='print "ready" os.execute "exec sleep 99"')).ready()
    job.process.terminate()
    status, _, errors = job.finish()
    assert status == -signal.SIGTERM and "giving up" in errors and "step 2 is saved" in errors
    resumes(2)


@pytest.mark.parametrize("ctrl_c", [False, True], ids=["head", "tee"])
def test_a_closed_pipe_lets_the_step_end_and_saves_it(start, resumes, ctrl_c):  # noqa: F811
    job = start(recipe(before_update=WAIT + ' print "to nobody"')).ready()
    job.process.stdout.close()
    job.process.stderr.close()
    if ctrl_c:
        job.process.send_signal(signal.SIGINT)
    job.process.stdin.close()
    assert job.process.wait(30) == (-signal.SIGINT if ctrl_c else -signal.SIGPIPE)
    resumes(3)


def test_a_signal_does_not_wait_for_the_last_evaluation(start, resumes):  # noqa: F811
    job = start(recipe(evaluation='print "ready" while true do end')).ready()
    job.process.terminate()
    assert job.finish()[0] == -signal.SIGTERM
    resumes(4)


def test_a_signal_waits_for_work_that_is_done_once(start, resumes):  # noqa: F811
    job = start(recipe().replace("function() end", f"function() {AWAIT_SIGNAL} end")).ready()
    job.process.terminate()
    assert job.finish()[0] == -signal.SIGTERM
    resumes(0)


@needs_mpi
@pytest.mark.parametrize("target", ["rank 1", "every process", "mpirun"])
def test_a_signal_stops_every_rank(start, tmp_path, target):  # noqa: F811
    code, number = recipe(before_update=AWAIT_SIGNAL), signal.SIGTERM
    if target == "mpirun":  # which passes SIGUSR1 on, but follows SIGTERM with SIGKILL
        job, number = start(code, launcher=[*MPIRUN, "-n", "2"]).ready(), signal.SIGUSR1
        job.process.send_signal(number)
    else:
        job = start(code, ranks=2).ready()
        for pid in [job.pid_of(1)] if target == "rank 1" else job.processes():
            os.kill(pid, number)
    status, _, errors = job.finish()
    assert status == (128 + number if target == "mpirun" else -number), errors
    assert "stopped after step 3" in errors and "stops:" not in errors
    assert "resuming run after step 3" in start(recipe()).finish()[2]


@pytest.mark.parametrize(
    ("hook", "code", "message", "saved"),
    [
        ("before_update", 'error "mine"', "mine", 2),
        (
            "before_update",
            "policy:backward(group, function(t) return { kl = t.logp:sum() / 0 } end)",
            "'kl'",
            2,
        ),
        (
            "before_update",
            "policy:backward(group, function(t) return t.logp:sum() * 3e38 end)",
            "finite in",
            2,
        ),
        ("after_update", 'error "mine"', "mine", 0),  # the weights of step 2 are gone
    ],
)
def test_an_error_saves_the_last_good_step(start, resumes, hook, code, message, saved):  # noqa: F811
    status, _, errors = start(recipe(**{hook: code})).finish()
    assert status == 1 and message in errors and f"step {saved}" in errors
    resumes(saved)


def test_ctrl_c_in_the_repl_raises_and_the_run_can_be_opened_again(terminal, tmp_path):
    header = 'local q = require "qhost"'
    (tmp_path / "r.lua").write_text(
        header + recipe(before_update='if not again then print "ready" io.read() end')
    )
    repl = terminal("--device", "cpu")
    repl.prompt()
    repl.send('again = false dofile "r.lua"\r')
    repl.expect("ready")
    repl.send(CTRL_C + "\r")
    repl.expect("interrupted")
    repl.expect("step 2 is saved")
    repl.prompt()
    repl.send('again = true dofile "r.lua"\r')
    repl.expect("resuming run after step 2")
    repl.expect("the adapter is in")


def test_the_repl_repeats_a_step_that_failed_before_it_changed_anything(run_qhost, tmp_path):
    lines = [
        f'policy = q.load("{CASE}/model"):lora {{ rank = 1 }} run = q.run(policy, {{ out = "run" }})',
        'for step in run:steps(3) do assert(step < 2, "mine") end',
        "for step in run:steps(3) do print(step) end",
    ]
    assert run_qhost("--device", "cpu", input="\n".join(lines)).stdout == "2\n3\n"


def test_any_recipe_takes_the_number_of_checkpoints_to_keep(run_qhost, tmp_path):
    code = "q.config {} " + recipe().replace('out = "run"', 'out = "run", save_every = 1')
    assert run_qhost("--device", "cpu", "-e", code, "keep_checkpoints=1", "best_by=-step").returncode == 0
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["000002", "000005"]


def test_two_jobs_cannot_share_a_folder(start, resumes):  # noqa: F811
    first = start(recipe(before_update=WAIT)).ready()
    second = start(recipe())
    _, errors = second.process.communicate()
    assert second.process.returncode == 1
    assert f"in use by another job, process {first.process.pid} on " in errors
    first.process.kill()
    first.finish()
    resumes(0)


@needs_mpi
def test_a_job_that_stalled_holds_nothing_that_the_next_one_needs(start, run_qhost):  # noqa: F811
    job = start(recipe(before_update=WAIT), ranks=2, QHOST_TIMEOUT="5").ready()
    os.kill(job.pid_of(1), signal.SIGSTOP)
    print(file=job.process.stdin, flush=True)
    assert job.process.wait(30) == 1
    again = run_qhost("--device", "cpu", "-e", recipe())  # while the first job's ranks are being ended
    assert again.returncode == 0 and "in use" not in again.stderr
    assert "rank 1 stalled" in job.finish()[2]


def test_a_job_whose_folder_is_deleted_leaves_the_next_one_alone(start, tmp_path):  # noqa: F811
    first = start(recipe(before_update=WAIT)).ready()
    shutil.rmtree(tmp_path / "run")
    subprocess.run(first.process.args[:-1] + [recipe(steps=1)], cwd=tmp_path, check=True, capture_output=True)

    def contents():
        return {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}

    before = contents()
    status, _, errors = first.finish("\n")
    assert status == 1 and "run was deleted or moved" in errors
    assert contents() == before


def test_metrics_outlive_their_checkpoints_and_a_summary_does_not_outlive_its_step(start, tmp_path):  # noqa: F811
    run = tmp_path / "run"
    assert start(recipe(steps=2)).finish()[0] == 0 and (run / "summary.json").exists()
    assert start(recipe(before_update='error "mine"')).finish()[0] == 1
    assert not (run / "summary.json").exists()
    metrics = (run / "metrics.jsonl").read_text()
    shutil.rmtree(run / "checkpoints")
    shutil.rmtree(run / "adapter")
    assert "earlier metrics are now metrics.jsonl.1" in start(recipe(steps=1)).finish()[2]
    assert (run / "metrics.jsonl.1").read_text() == metrics != ""


def test_a_step_whose_metrics_cannot_be_written_is_saved(start):  # noqa: F811
    status, _, errors = start(
        recipe(after_update='os.execute "rm run/metrics.jsonl; mkdir run/metrics.jsonl"')
    ).finish()
    assert status == 1 and "Is a directory" in errors and "step 3 is saved" in errors


def test_training_goes_on_while_a_checkpoint_is_written(start, tmp_path):  # noqa: F811
    # The last file that it writes is a pipe here, so the save can't get past it.
    block = """
    local begin_save = require("qhost.run.checksums").write
    require("qhost.run.checksums").write = function(draft)
      begin_save(draft)
      os.execute(("mkfifo %s/tensors.sfv.$PPID.part"):format(draft))
    end
    """
    code = recipe(after_update=WAIT).replace('out = "run"', 'out = "run", save_every = 2')
    job = start(code.replace("for step in", block + "for step in")).ready()
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["000001", "partial"]
    job.process.kill()
    job.finish()
    assert "resuming run after step 0" in start(code.replace(WAIT, "")).finish()[2]


def test_a_file_that_cannot_grow_leaves_the_previous_checkpoint_whole(qhost, resumes, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))

    command = [qhost, "--device", "cpu", "-e"]
    subprocess.run([*command, recipe(steps=2, evaluation="os.exit()")], cwd=tmp_path, check=True)
    done = subprocess.run(
        [*command, recipe()], cwd=tmp_path, preexec_fn=limit, capture_output=True, text=True
    )
    assert done.returncode == 1 and "step 4 wasn't saved" in done.stderr and "File too large" in done.stderr
    assert not (tmp_path / "run/checkpoints/partial").exists()
    resumes(2)


@pytest.mark.parametrize(("has_spare", "free"), [(False, "20K"), (True, "20K"), (True, "0")])
def test_a_full_disk_leaves_the_previous_checkpoint_whole(qhost, resumes, tmp_path, has_spare, free):
    (tmp_path / "small").mkdir()
    mount = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=1m none small && eval "$0"']
    if subprocess.run([*mount, "true"], cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("can't mount a small file system")
    fill = f'os.execute "cat /dev/zero >small/ballast 2>/dev/null; truncate -s -{free} small/ballast"'
    spare = "run:save()" if has_spare else ""
    code = recipe("small/run", steps=2, evaluation=f"{spare} {fill} for _ in run:steps(3) do {LOG} end")
    script = '"$1" --device cpu -e "$2"; cp -r small/run run'
    done = subprocess.run([*mount, script, qhost, code], cwd=tmp_path, capture_output=True, text=True)
    if has_spare:
        assert "only the last checkpoint and the best are kept" in done.stderr
        assert json.loads((tmp_path / "run/summary.json").read_text()) == {"steps": 3}
    else:
        assert "step 3 wasn't saved" in done.stderr and "No space left on device" in done.stderr
        resumes(2)


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ('q.load("builtin:glm-mini", { max_memory_gib = 1e-5 })', "more ranks"),
        ("model:lora { rank = 4096 }", "lower the rank"),
        ("model:lora { rank = 256 }", "lower the rank"),
        ("policy:backward({ { tokens = long } }, loss)", "shorter sequences"),
        ("policy:sample({ { 1 } }, { max_tokens = 100000, ignore_eos = true })", "lower max_tokens"),
    ],
)
def test_the_repl_survives_running_out_of_memory(run_qhost, code, advice):
    lines = [
        'model = q.load("builtin:glm-mini", { max_memory_gib = 0.004 }) policy = model:lora { rank = 1 }',
        "long = {} for i = 1, 20000 do long[i] = 1 end",
        "function loss(t) return -t.logp:sum() end",
        code,
        "policy:backward({ { tokens = { 1, 2 } } }, loss).tokens, policy:step({ lr = 1 }).grad_norm > 0",
    ]
    done = run_qhost("--device", "cpu", input="\n".join(lines))
    (message,) = (line for line in done.stderr.splitlines() if line.startswith("qhost:"))
    assert "out of cpu memory" in message and "GiB" in message and advice in message
    assert done.stdout == "1\ttrue\n"


@pytest.mark.parametrize(
    ("name", "ranks"), [("sft", 1), ("grpo_dapo", 1), pytest.param("sft", 4, marks=needs_mpi)]
)
def test_runs_killed_at_random_moments_end_as_unbroken_ones(qhost, name, ranks):
    tool = [sys.executable, ROOT / "tools/check_kills.py", "--qhost", qhost, "steps=6", "--recipes", name]
    done = subprocess.run(
        [*tool, "--ranks", str(ranks), "--kills", "5" if ranks == 1 else "2"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
