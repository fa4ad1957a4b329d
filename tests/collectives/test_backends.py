"""Runs the conformance suite on each backend, as one process per rank."""

import contextlib
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.hardware import mpirun, need_gpus, sharing_a_gpu
from support.programs import TEST_BIN, started

BACKENDS = [
    pytest.param(name, marks=getattr(pytest.mark, name))
    for name in ("shm", "mpi", "tcp", "emulated")
]
KILLS = {"KillLast": 2, "KillFirst": 0, "KillLastAfterFork": 2, "KillFirstAfterFork": 0}
TIMEOUTS = ["ASlowRank", "ExtendingTheTimeout", "AStoppedRankIs", "AStoppedRankZero", "TimeInWhich"]

# Keeps each rank's output and exit code, and hides the code from mpirun, which would end the rest.
RECORD = 'out=$0/${OMPI_COMM_WORLD_RANK:-$RANK}; "$@" > $out.log 2>&1; echo $? > $out.code'


def mpi_environment():
    """Open MPI is not built for the sanitizers, so they cannot judge what happens inside it."""
    extras = {"ASAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "ignore_noninstrumented_modules=1"}
    return {name: f"{os.environ.get(name, '')}:{extra}" for name, extra in extras.items()}


def run_suite(backend, ranks, tests, folder, victim=None, prefix=()):
    folder.mkdir(exist_ok=True)
    program = TEST_BIN / ("conformance_gpu" if backend == "nccl" else "conformance")
    command = ["sh", "-c", RECORD, folder, *prefix, program, f"--gtest_filter={tests}"]
    env = {
        "ALLSTEP_TEST_BACKEND": "nccl" if backend == "emulated" else backend,
        "ALLSTEP_TEST_FOLDER": str(folder / "store"),
        "WORLD_SIZE": str(ranks),
    }
    if backend == "mpi":
        flags = ["--enable-recovery", "--mca", "btl", "self,vader"]
        if tests.startswith("Faults"):
            # Ranks that saw a fault skip MPI_Finalize. mpirun would then end the job, but with
            # --enable-recovery it may leave the others waiting there.
            flags += ["--mca", "async_mpi_finalize", "1"]
        jobs = [([*mpirun(ranks, *flags), *command], mpi_environment())]
    else:
        jobs = [(command, {"RANK": str(rank)}) for rank in range(ranks)]
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(started(*job, env=env | own)) for job, own in jobs]
        for process in processes:
            process.wait(timeout=180)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # A victim's child.

    logs = [(folder / f"{rank}.log").read_text() for rank in range(ranks)]
    report = "\n".join(f"--- rank {rank} ---\n{log}" for rank, log in enumerate(logs))
    for rank, log in enumerate(logs):
        code = int((folder / f"{rank}.code").read_text())
        assert code == (128 + signal.SIGKILL if rank == victim else 0), report
        assert rank == victim or re.search(r"PASSED  \] [1-9]", log), report


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 5], ids="{}_ranks".format)
@pytest.mark.parametrize("backend", BACKENDS)
def test_conformance(backend, ranks, tmp_path):
    run_suite(backend, ranks, "Conformance.*", tmp_path)


@pytest.mark.parametrize("backend", BACKENDS)
def test_mismatches_departures_and_interrupts(backend, tmp_path):
    others = ":".join(f"*.{name}*" for name in [*TIMEOUTS, "Kill"])
    run_suite(backend, 3, f"Faults.*-{others}", tmp_path)


@pytest.mark.parametrize("backend", BACKENDS)
def test_slow_and_stopped_ranks(backend, tmp_path):
    def run(name):
        run_suite(backend, 3, f"Faults.{name}*", tmp_path / name)

    with ThreadPoolExecutor() as pool:  # They mostly sleep.
        list(pool.map(run, TIMEOUTS))


@pytest.mark.parametrize("name", KILLS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_killed_rank(backend, name, tmp_path):
    run_suite(backend, 3, f"Faults.{name}/*", tmp_path, victim=KILLS[name])


@pytest.mark.mpi
def test_mpi_store_and_errors(tmp_path):
    run_suite("mpi", 2, "Mpi.*-*CountsBeyond*", tmp_path)


@pytest.mark.large
def test_mpi_counts_beyond_32_bits(tmp_path):
    run_suite("mpi", 2, "Mpi.CountsBeyond*", tmp_path)


@pytest.mark.gpu
def test_conformance_on_one_gpu(tmp_path):
    need_gpus(1)
    run_suite("nccl", 1, "Conformance.*", tmp_path)


@pytest.mark.gpu
def test_two_ranks_that_share_a_gpu(tmp_path):
    need_gpus(1)
    tests = "Conformance.All*:Conformance.ReduceScatter*:Conformance.Broadcast*"
    run_suite("nccl", 2, tests, tmp_path, prefix=sharing_a_gpu())


@pytest.mark.multi_gpu
@pytest.mark.parametrize("ranks", [2, 3, 4, 5])
def test_conformance_on_several_gpus(ranks, tmp_path):
    need_gpus(ranks)
    # NCCL leaves two communicators that work at once to their user, and allstep has only one.
    run_suite("nccl", ranks, "Conformance.*-*TwoCommunicators*", tmp_path)


@pytest.mark.multi_gpu
@pytest.mark.parametrize("name", ["EachKindOfMismatch*", "ARankThatLeaves*", "KillLast/*"])
def test_faults_on_several_gpus(name, tmp_path):
    need_gpus(3)
    run_suite("nccl", 3, f"Faults.{name}", tmp_path, victim=KILLS.get(name.removesuffix("/*")))
