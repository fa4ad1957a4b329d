"""Whole jobs on one host. The same tests run on CPU ranks and on GPUs."""

import os
import signal
import sys
import time
from dataclasses import dataclass

import pytest
from integration.jobs import JOB, assert_exact, reports_in
from support.hardware import gpu_count, mpirun, need_gpus, need_mpi, sharing_a_gpu
from support.programs import ALLSTEP, run


@dataclass
class Setting:
    launcher: str
    backend: str
    ranks: int
    one_gpu: bool = False

    def run(self, *words, **options):
        start = [ALLSTEP, "run", "-n", self.ranks]
        if self.launcher == "mpirun":
            start = mpirun(self.ranks)
        device = "cuda" if self.backend == "nccl" else "cpu"
        env = {"ALLSTEP_DEVICE": device, "ALLSTEP_BACKEND": "mpi" if self.backend == "mpi" else ""}
        worker = sharing_a_gpu(JOB) if self.one_gpu else [JOB]
        return run(*start, *worker, *words, env=env, **options)

    def reports(self, mode):
        reports = reports_in(self.run(mode).stdout, self.ranks)
        assert {report["backend"] for report in reports} == {self.backend}
        return reports


def case(launcher, backend, ranks, mark):
    return pytest.param((launcher, backend, ranks), marks=mark, id=f"{launcher}-{backend}-{ranks}")


SEVERAL_RANKS = [
    case("allstep", "shm", 2, pytest.mark.cpu),
    case("mpirun", "shm", 4, pytest.mark.cpu),
    case("mpirun", "mpi", 3, pytest.mark.cpu),
    case("allstep", "nccl", "sharing", pytest.mark.gpu),
    *(
        case(launcher, "nccl", ranks, pytest.mark.multi_gpu)
        for launcher in ("allstep", "mpirun")
        for ranks in (2, 4, "all")
    ),
]
ANY_RANKS = [*SEVERAL_RANKS, case("allstep", "nccl", 1, pytest.mark.gpu)]


@pytest.fixture
def setting(request):
    launcher, backend, ranks = request.param
    if ranks == "sharing":
        need_gpus(1)
        return Setting(launcher, backend, 2, one_gpu=True)
    ranks = max(gpu_count(), 2) if ranks == "all" else ranks
    if backend == "nccl":
        need_gpus(ranks)
    if backend == "mpi":
        need_mpi()
    return Setting(launcher, backend, ranks)


@pytest.mark.parametrize("setting", ANY_RANKS, indirect=True)
def test_reaches_the_weights_of_one_process_with_a_device_for_each_rank(setting):
    reports = setting.reports("train")
    assert_exact(reports)
    assert [report["local_rank"] for report in reports] == list(range(setting.ranks))
    on_gpus = setting.backend == "nccl"
    devices = setting.ranks if on_gpus and not setting.one_gpu else 1
    assert len({report["device"] for report in reports}) == devices
    for report in reports:
        assert report["loaded_cuda"] == on_gpus
        assert report["loaded_mpi"] == (setting.backend == "mpi")
        if setting.launcher == "mpirun" and "OMP_NUM_THREADS" not in os.environ:
            assert report["threads"] <= max(1, len(report["cores"]) // setting.ranks)


@pytest.mark.parametrize("setting", SEVERAL_RANKS, indirect=True)
def test_buckets_are_summed_while_backward_runs(setting):
    assert all(report["summed_during_backward"] >= 2 for report in setting.reports("overlap"))


@pytest.mark.parametrize("setting", ANY_RANKS, indirect=True)
def test_a_process_may_have_several_groups_and_be_pinned(setting):
    reports = setting.reports("groups")
    assert all(report["sums"] == [setting.ranks * k for k in (1, 2, 3)] for report in reports)
    cores = [core for report in reports for core in report["cores"]]
    if setting.backend != "nccl" and setting.ranks <= len(os.sched_getaffinity(0)):
        assert len(set(cores)) == len(cores)


@pytest.mark.parametrize("setting", SEVERAL_RANKS, indirect=True)
def test_a_killed_rank_ends_the_job_and_is_named(setting):
    assert "rank 1" in setting.run("train", 1, expect=128 + signal.SIGKILL).stderr


@pytest.mark.parametrize("setting", SEVERAL_RANKS, indirect=True)
def test_a_rank_that_exits_early_is_named(setting):
    errors = setting.run("desert", 1, expect=1).stderr
    assert "(caused by rank 1)" in errors and '"one too many" at ' in errors


@pytest.mark.cpu
def test_torchrun_restarts_a_job_on_the_store_that_its_agent_keeps():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 3]
    flags = [
        "--master-addr",
        "127.0.0.1",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--rdzv-backend",
        "c10d",
    ]
    flags += ["--local-addr", "127.0.0.1", "--max-restarts", 1, "--no-python"]
    result = run(*torchrun, *flags, JOB, "train", 1, env={"ALLSTEP_DEVICE": "cpu"})
    assert_exact(reports_in(result.stdout, 3))


@pytest.mark.cpu
def test_srun_variables_are_enough():
    step = {
        "ALLSTEP_DEVICE": "cpu",
        "SLURM_JOB_ID": f"{os.getpid()}{time.time_ns()}",
        "SLURM_STEP_ID": "0",
        "SLURM_NTASKS": "2",
        "SLURM_NODEID": "0",
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_STEP_TASKS_PER_NODE": "2",
    }
    tasks = 'for r in 1 0; do SLURM_PROCID=$r SLURM_LOCALID=$r "$0" train & done; wait'
    assert_exact(reports_in(run("sh", "-c", tasks, JOB, env=step).stdout, 2))


@pytest.mark.cpu
@pytest.mark.parametrize("wish", [{"ALLSTEP_DEVICE": "cuda"}, {"ALLSTEP_BACKEND": "nccl"}])
def test_asking_for_a_gpu_never_falls_back_to_the_cpu(wish):
    result = run(JOB, "train", env={"CUDA_VISIBLE_DEVICES": "", **wish}, expect=1)
    assert "cuda" in result.stderr.lower() and not result.stdout


@pytest.mark.gpu
def test_more_ranks_than_gpus_are_refused():
    need_gpus(1)
    errors = Setting("allstep", "nccl", gpu_count() + 1).run("train", expect=1).stderr
    assert "more ranks than visible GPUs" in errors
