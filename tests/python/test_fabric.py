"""What GPU ranks make of their GPUs and of NCCL's log, with tests/nccl standing in for both."""

import pytest
from test_ranks import Job, slurm_task


@pytest.fixture
def join(qhost, tmp_path):
    """Runs two ranks that see these GPUs, and returns what each ended with."""
    built = qhost.parent / "tests"
    if not (built / "nccl_rank").exists():
        pytest.skip("needs the tests' own build beside qhost")
    for name in "libnccl.so.2", "libnvidia-ml.so.1":
        (tmp_path / name).symlink_to(built / "libnccl_stand_in.so")

    def run(*visible, **variables):
        variables |= {"LD_LIBRARY_PATH": str(tmp_path), "NCCL_DEBUG": variables.get("NCCL_DEBUG", "")}
        jobs = [
            Job(
                [built / "nccl_rank"], tmp_path, variables | slurm_task(rank) | {"CUDA_VISIBLE_DEVICES": gpus}
            )
            for rank, gpus in enumerate(visible)
        ]
        return [job.finish() for job in jobs]

    return run


@pytest.mark.parametrize("visible", [("0,1", "0,1"), ("0", "1")], ids=["all GPUs", "one GPU a task"])
def test_ranks_on_different_gpus_keep_nvlink(join, visible):
    assert join(*visible) == [(0, "NVLink; joined\n", ""), (0, "", "")]


def test_ranks_that_share_a_gpu_are_told_so(join):
    _, output, errors = join("3", "3")[0]
    assert output == "TCP; joined\n" and "share a GPU" in errors


@pytest.mark.parametrize(
    ("visible", "advice"), [(("0", "1"), "--gpu-bind=none"), (("0,1",) * 2, "P2P_DISABLE")]
)
def test_unused_nvlink_is_warned_of(join, visible, advice):
    _, output, errors = join(*visible, STAND_IN_VIA="SHM/direct/direct")[0]
    assert output == "host memory; joined\n"
    assert "have NVLink, but NCCL isn't using it" in errors and advice in errors


def test_the_users_own_log_is_left_alone(join):
    _, output, errors = join("0", "1", NCCL_DEBUG="INFO")[0]
    assert "via P2P/CUMEM\nNCCL, whose own log has the paths" in output and errors == ""


def test_a_slow_start_is_no_stall(join):
    first, second = join("0", "1", STAND_IN_SLOW="1", QHOST_TIMEOUT="3")
    assert (first, second) == ((0, "NVLink; joined\n", ""), (0, "", ""))


def test_a_fault_of_the_network_ends_the_job_and_blames_no_rank(join):
    for status, _, errors in join("0", "1", STAND_IN_FAULT="1"):
        assert status == 1 and "died" not in errors
        assert "NCCL failed on rank 1: remote process" in errors and "completion with error 12" in errors
