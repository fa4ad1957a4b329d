"""Sub-groups and new connections on each backend, and jobs of launchers other than ours."""

import json
import re

import pytest
from integration.jobs import JOB, assert_exact, reports_in
from support.hardware import mpirun, need_mpi
from support.programs import ALLSTEP, BUILD, TEST_BIN, run

CPU = {"ALLSTEP_DEVICE": "cpu"}
STANDIN = BUILD / "tests" / "lib" / "liballstep_standin.so"


def on(backend, ranks, *command, **options):
    if backend == "mpi":
        need_mpi()
        return run(*mpirun(ranks), *command, env=CPU | {"ALLSTEP_BACKEND": "mpi"}, **options)
    if backend == "nccl" and not STANDIN.exists():
        pytest.skip("built without CUDA's headers")
    env = CPU if backend == "shm" else {"ALLSTEP_DEVICE": "", "ALLSTEP_DEVICE_PLUGIN": str(STANDIN)}
    return run(ALLSTEP, "run", "-n", ranks, *command, env=env, **options)


def records_in(output):
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def test_the_runtimes_tests_of_sub_groups_pass_on_mpi():
    output = on(
        "mpi", 3, TEST_BIN / "runtime_test", "--gtest_filter=Split.*", "--gtest_color=no"
    ).stdout
    assert len(re.findall(r"PASSED  \] [1-9]", output)) == 3


@pytest.mark.parametrize("backend", ["shm", "mpi", "nccl"])
def test_a_fault_in_a_sub_group_names_the_job_wide_rank(backend):
    errors = on(backend, 3, JOB, "desert_sub_group", 2, expect=1).stderr
    assert re.search(r"rank 2 (died|left the group) while rank 1 waited", errors), errors
    assert "(caused by rank 2)" in errors


@pytest.mark.parametrize(("backend", "victim"), [("shm", 0), ("shm", 1), ("nccl", 0)])
def test_survivors_go_on_over_a_new_connection(backend, victim):
    result = on(backend, 3, JOB, "survive", victim)
    survivors = [rank for rank in range(3) if rank != victim]
    records = sorted(records_in(result.stdout), key=lambda record: record["rank"])
    assert [record["id"] for record in records] == survivors
    for record in records:
        assert (record["blamed"], record["died"]) == (victim, True)
        assert (record["backend"], record["size"]) == (backend, 2)
        assert record["sum"] == sum(survivors)
    if backend == "nccl":
        # The device went on for those who had queued the sum before they learnt of the death.
        went_on = [record for record in records if "void_reads_as_nan" in record]
        assert went_on
        assert all(each["void_reads_as_nan"] and each["flags"] == [0, 1] for each in went_on)
        assert "the latest results on the GPU are void" in result.stderr


def test_the_variables_of_mpichs_mpirun_are_enough():
    start = 'for r in 1 0; do PMI_RANK=$r MPI_LOCALRANKID=$r sh -c "$0 train; :" & done; wait'
    wrapped = "export PMI_SIZE=2 MPI_LOCALNRANKS=2; " + start
    assert_exact(reports_in(run("sh", "-c", wrapped, JOB, env=CPU).stdout, 2))
