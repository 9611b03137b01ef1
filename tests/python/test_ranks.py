"""Several processes as one job, on CPU ranks: starting, failing and ending. test_sharding.py has the numbers."""

import ctypes
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
from terminal import CTRL_C, CTRL_D

pytestmark = pytest.mark.skipif(not shutil.which("mpirun"), reason="CPU ranks need OpenMPI")

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
LOAD = 'model = q.load "builtin:glm-mini" batch = { { tokens = { 1, 2, 3, 4 } }, { tokens = { 5, 6 } } } '
BUSY = LOAD + 'model:score(batch) print "ready" while true do model:score(batch) end'
IDLE = LOAD + 'model:score(batch) print "ready" io.read() print(#model:score(batch))'
TRAIN = (
    LOAD
    + """
local policy = model:lora { rank = 4 }
policy:backward(batch, function(out) return -out.logp:sum() end)
print(policy:step({ lr = 0.01, optimizer = "sgd", max_grad_norm = math.huge }).grad_norm)
print(policy:score(batch)[1].logp[4])
print(unpack(policy:sample({ { 1, 2 } }, { max_tokens = 4, temperature = 0, stop = "never" })[1][1].tokens))
"""
)


class Job:
    """A command, and every process that inherits its environment."""

    def __init__(self, command, folder, variables):
        self.mark = f"XDG_CACHE_HOME={folder}".encode()
        own = {"XDG_CACHE_HOME": str(folder), "TMPDIR": str(folder), "OMP_NUM_THREADS": "1"}
        self.process = subprocess.Popen(
            command,
            cwd=folder,
            env={**os.environ, **own, **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def ready(self):
        assert self.process.stdout.readline() == "ready\n", self.finish()
        return self

    def await_work(self):
        """Until it has computed for long enough to be inside the loop that follows its last words."""
        before = cpu_seconds(self)
        while cpu_seconds(self) < before + 0.03:
            time.sleep(0.01)
        return self

    def processes(self):
        """The environment of each, by process id."""
        found = {}
        for path in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if self.mark in (variables := path.read_bytes().split(b"\0")):
                    found[int(path.parent.name)] = variables
        return found

    def pid_of(self, rank):
        if rank == 0:
            return self.process.pid
        (pid,) = (p for p, v in self.processes().items() if f"OMPI_COMM_WORLD_RANK={rank}".encode() in v)
        return pid

    def listeners(self):
        """The addresses on which the job's processes listen."""
        table = subprocess.run(["ss", "-Hltnp"], capture_output=True, text=True, check=True).stdout
        pids = self.processes()
        return [
            line.split()[3]
            for line in table.splitlines()
            if any(int(pid) in pids for pid in re.findall(r"pid=(\d+)", line))
        ]

    def finish(self, input=""):
        """The status, output and errors, once nothing of the job is left, which must be within 30 seconds."""
        deadline = time.monotonic() + 30
        output, errors = self.process.communicate(input, timeout=30)
        while self.processes():
            assert time.monotonic() < deadline, "a process was left behind"
            time.sleep(0.05)
        return self.process.returncode, output, errors


@pytest.fixture
def start(qhost, tmp_path):
    jobs = []

    def start_job(code, ranks=None, launcher=(), **variables):
        flags = ["--device", "cpu", *(["--ranks", str(ranks)] if ranks else [])]
        jobs.append(Job([*launcher, qhost, *flags, "-e", code], tmp_path, variables))
        return jobs[-1]

    yield start_job
    for job in jobs:
        for pid in job.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        job.process.wait()


def numbers(job):
    status, output, errors = job.finish()
    assert status == 0, errors
    return [float(word) for word in output.split()]


def test_the_recipe_runs_once_and_gives_what_one_rank_does(start):
    alone = numbers(start(TRAIN))
    assert len(alone) == 8
    assert numbers(start(TRAIN, ranks=2)) == pytest.approx(alone, rel=1e-4)
    assert numbers(start(TRAIN, launcher=[*MPIRUN, "-n", "2"])) == pytest.approx(alone, rel=1e-4)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ('print(require("qhost.ranks").size)', (0, "4\n", "")),
        (LOAD + "os.exit(7)", (7, "", "")),
        (LOAD + 'error("no good", 0)', (1, "", "qhost: no good\n")),
    ],
)
def test_status_and_output_are_the_recipes(start, code, expected):
    assert start(code, ranks=4).finish() == expected


def test_bad_input_gives_one_ranks_errors_and_the_job_goes_on(start):
    code = """
    local cycle = {}
    cycle[1], cycle.tokens = cycle, cycle
    for _, sequence in ipairs {
      7, cycle, { tokens = { 1, print } }, { tokens = { 1, io.stdout } }, { tokens = { 1, 0 / 0 } },
      { tokens = { 1, 2 }, mask = print }, { tokens = { 1, 2 }, temperature = "1" },
      { tokens = { 1, 2 }, allowed = { 3 } }, { tokens = { 1, 2 }, other = cycle, hook = print },
    } do
      local ok, problem = pcall(model.score, model, { sequence })
      print(ok or problem)
    end
    model:close()
    print(pcall(model.score, model, batch))
    """
    status, output, _ = alone = start(LOAD + code).finish()
    assert (status, output.count("sequence 1"), output.count("true")) == (0, 8, 1)
    assert start(LOAD + code, ranks=2).finish() == alone


def test_a_dropped_policy_is_freed_with_the_next_call(start):
    code = """
    model:lora():close() -- the workspace stays
    local before = model:memory().held_gib
    local policy = model:lora {}
    print(model:memory().held_gib > before)
    policy = nil
    collectgarbage()
    print(model:memory().held_gib == before)
    """
    assert start(LOAD + code, ranks=2).finish() == (0, "true\ntrue\n", "")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PATH": "/nonexistent"}, "apt install openmpi-bin"),
        ({"QHOST_TIMEOUT": "soon"}, "QHOST_TIMEOUT must be a number of seconds"),
    ],
)
def test_a_job_that_cannot_start_says_why(start, variables, message):
    status, _, errors = start("print(1)", ranks=2, **variables).finish()
    assert status == 1 and message in errors


def test_ranks_must_match_the_launchers(start):
    status, _, errors = start("print(1)", ranks=3, launcher=[*MPIRUN, "-n", "2"]).finish()
    assert status == 1 and "--ranks is 3, but the launcher started 2" in errors


def test_the_repl_survives_errors_and_ctrl_c(terminal):
    repl = terminal("--device", "cpu", "--ranks", "2", PATH=os.environ["PATH"])
    repl.prompt()
    repl.enter(LOAD)
    assert "token ids are integers" in repl.enter("model:score { { tokens = { -1 } } }")
    for _ in range(5):  # most land within a call
        repl.send("print('run' .. 'ning') while true do model:score(batch) end\r")
        repl.expect("running")
        time.sleep(0.05)
        repl.send(CTRL_C)
        assert "qhost: interrupted" in repl.prompt()
        assert repl.enter("#model:score(batch)") == "2\n"
    repl.send(CTRL_D)
    assert repl.wait() == 0


def cpu_seconds(job):
    fields = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in job.processes()]
    return sum(int(field[11]) + int(field[12]) for field in fields) / os.sysconf("SC_CLK_TCK")


def test_idle_ranks_neither_spin_nor_time_out(start):
    job = start(IDLE, ranks=2, QHOST_TIMEOUT="3").ready()
    before = cpu_seconds(job)
    time.sleep(4)
    assert cpu_seconds(job) - before < 0.5
    assert job.finish("\n") == (0, "2\n", "")


@pytest.mark.parametrize("code", [BUSY, IDLE], ids=["busy", "idle"])
@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_rank_is_named_by_all_the_others(start, code, victim):
    job = start(code, ranks=4).ready()
    os.kill(job.pid_of(victim), signal.SIGKILL)
    job.process.wait(30)
    status, _, errors = job.finish()
    assert status == (1 if victim else -signal.SIGKILL)
    for rank in {0, 1, 2, 3} - {victim}:
        assert f"rank {rank} stops: rank {victim} died" in errors


@pytest.mark.parametrize("victim", [1, 3])
def test_a_stalled_rank_is_named_by_all_the_others(start, victim):
    job = start(BUSY, ranks=4, QHOST_TIMEOUT="3").ready()
    os.kill(job.pid_of(victim), signal.SIGSTOP)
    status, _, errors = job.finish()
    assert status == 1
    for rank in {0, 1, 2, 3} - {victim}:
        assert f"rank {rank} stops: rank {victim} stalled" in errors


def test_a_stalled_rank_0_is_named_too_and_agrees_when_it_goes_on(start):
    # It stops itself within a call, since it may rest between them for ever.
    code = """
    local native, buffer = require "qhost.native.ranks", require "string.buffer"
    local call = { module = "os", name = "time", arguments = { n = 0 }, in_use = {} }
    native.call(function() os.execute "kill -STOP $PPID" end, buffer.encode(call))
    require("qhost.native.system").sleep(60)
    """
    job = start(code, ranks=2, QHOST_TIMEOUT="1")
    assert "rank 1 stops: rank 0 stalled" in job.process.stderr.readline()
    job.process.send_signal(signal.SIGCONT)
    status, _, errors = job.finish()
    assert status == 1 and "rank 0 stops: rank 0 stalled" in errors


def test_a_job_that_is_suspended_as_a_whole_goes_on(start):
    job = start(BUSY, ranks=2, QHOST_TIMEOUT="2").ready()
    pids = [job.pid_of(rank) for rank in (0, 1)]
    for number, seconds in (signal.SIGSTOP, 3), (signal.SIGCONT, 1):
        for pid in pids:
            os.kill(pid, number)
        time.sleep(seconds)
    job.process.send_signal(signal.SIGINT)
    status, _, errors = job.finish()
    assert (status, errors) == (-signal.SIGINT, "qhost: interrupted\n"), errors


def test_ctrl_c_ends_every_rank_with_one_message(start):
    job = start(BUSY, ranks=2).ready()
    job.process.send_signal(signal.SIGINT)
    assert job.finish() == (-signal.SIGINT, "", "qhost: interrupted\n")


def test_killing_mpirun_leaves_nothing_behind(start):
    job = start(BUSY, launcher=[*MPIRUN, "-n", "2"]).ready()
    job.process.kill()
    assert job.finish()[0] == -signal.SIGKILL


def can_reach_childrens_files():
    pidfd_getfd = 438
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child, suppress(OSError):
        return ctypes.CDLL(None).syscall(pidfd_getfd, os.pidfd_open(child.pid), 0, 0) >= 0
    return False


def slurm_task(rank):
    """What srun tells each of two tasks on one node."""
    step = {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NUM_NODES": "1",
    }
    return {**step, "SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)}


@pytest.mark.skipif(not shutil.which("ss"), reason="needs iproute2")
def test_rank_0_listens_on_loopback_and_admits_only_ticket_holders(start, tmp_path):
    code = 'print "ready" io.read() print(require("qhost.ranks").size)'
    first, ticket = start(code, **slurm_task(0)), tmp_path / ".qhost-slurm-7.0"
    while not ticket.exists():
        assert first.process.poll() is None
        time.sleep(0.01)
    assert ticket.stat().st_mode & 0o777 == 0o600
    ((host, port),) = (address.split(":") for address in first.listeners())
    assert host == "127.0.0.1"
    with socket.create_connection((host, int(port)), timeout=30) as stranger:
        stranger.sendall(
            bytes(16) + (1).to_bytes(4, "little") + bytes(72)
        )  # rank 1's greeting, with no secret
        assert stranger.recv(1) == b""

    second = start(code, **slurm_task(1))
    first.ready()
    assert first.listeners() == [] and not ticket.exists()
    assert first.finish("\n") == (0, "2\n", "")
    assert second.finish() == (0, "", "")


@pytest.mark.skipif(not shutil.which("ss"), reason="needs iproute2")
def test_a_running_job_listens_on_loopback_alone(start):
    job = start(IDLE, ranks=2).ready()
    addresses = job.listeners()  # mpirun's
    assert job.finish("\n")[0] == 0
    if not any("%lo:" in address for address in addresses) and not can_reach_childrens_files():
        pytest.skip("this container forbids pidfd_getfd")
    assert [address for address in addresses if not re.match(r"127\.0\.0\.1:|.*%lo:", address)] == []


@pytest.fixture
def two_nodes(tmp_path):
    """The mpirun command for a rank in each of two network namespaces, which only a cable joins."""
    probe = "unshare --net --uts ip link add name one type veth peer name two"
    if subprocess.run(probe, shell=True, capture_output=True).returncode != 0:
        pytest.skip("making network namespaces needs iproute2 and privilege")
    hold = ["unshare", "--net", "--uts", "sh", "-c", "echo && read line"]
    nodes = [subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(2)]
    enter = [["nsenter", "--net", "--uts", "--target", str(node.pid)] for node in nodes]
    for node in nodes:
        node.stdout.readline()
    cable = f"ip link add name cable type veth peer name cable netns {nodes[1].pid}"
    subprocess.run([*enter[0], *cable.split()], check=True)
    for number, prefix in enumerate(enter, 1):
        setup = f"echo node{number} > /proc/sys/kernel/hostname; ip address add 192.0.2.{number}/24 dev cable"
        subprocess.run(
            [*prefix, "sh", "-ec", f"{setup}; ip link set cable up; ip link set lo up"], check=True
        )
    remote_shell = tmp_path / "enter"
    remote_shell.write_text(f'#!/bin/sh\nshift\nexec {" ".join(enter[1])} sh -c "$*"\n')
    remote_shell.chmod(0o755)
    yield [
        *enter[0],
        *MPIRUN,
        "--mca",
        "plm_rsh_agent",
        remote_shell,
        "--host",
        "192.0.2.1,192.0.2.2",
        "-n",
        "2",
    ]
    for node in nodes:
        node.communicate()


def test_two_nodes_give_what_one_does(start, two_nodes):
    assert numbers(start(TRAIN, launcher=two_nodes)) == numbers(start(TRAIN, ranks=2))


def test_a_rank_killed_on_another_node_is_named(start, two_nodes):
    job = start(BUSY, launcher=two_nodes).ready()
    os.kill(job.pid_of(1), signal.SIGKILL)
    status, _, errors = job.finish()
    assert status != 0
    assert re.search(r"rank 0 stops: rank 1 died \(process \d+ on node2\)", errors)


def test_a_node_that_falls_silent_is_named(start, two_nodes):
    job = start(IDLE, launcher=two_nodes).ready()
    remote = job.pid_of(1)
    subprocess.run(f"nsenter --net --target {remote} ip link set cable down".split(), check=True)
    began = time.monotonic()
    assert "rank 0 stops: rank 1 died" in job.process.stderr.readline()
    while remote in job.processes():
        assert time.monotonic() - began < 30
        time.sleep(0.05)
    assert time.monotonic() - began < 30
