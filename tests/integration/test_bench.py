import json

import pytest
from support.hardware import mpirun, need_mpi
from support.programs import ALLSTEP, BIN, run

BENCH = BIN / "allstep-bench"
FLAGS = ["--bytes", "4,4K,1000004", "--rounds", 3, "--json"]


def assert_lines(output, backend, ranks):
    lines = [json.loads(line) for line in output.splitlines()]
    assert [line["bytes"] for line in lines] == [4, 4096, 1000004]
    assert all((line["backend"], line["ranks"]) == (backend, ranks) for line in lines)
    bus = 1000004 / lines[2]["microseconds"] / 1e3 * 2 * (ranks - 1) / ranks
    assert lines[2]["bus_gb_per_second"] == pytest.approx(bus, abs=1e-3, rel=1e-3)


@pytest.mark.parametrize(
    ("backend", "memory"), [("shm", "bucket"), ("shm", "ordinary"), ("mpi", "bucket")]
)
def test_prints_a_line_per_size(backend, memory):
    if backend == "mpi":
        need_mpi()
    result = run(ALLSTEP, "bench", "-n", 3, "--backend", backend, "--memory", memory, *FLAGS)
    assert_lines(result.stdout, backend, 3)


def test_bare_mpi_prints_the_same_lines():
    need_mpi()
    assert_lines(run(*mpirun(2), BIN / "benchmarks" / "bare_mpi", *FLAGS).stdout, "bare-mpi", 2)


@pytest.mark.parametrize(
    "flags",
    [("--bytes", "4096,6"), ("--bytes", "9999999G"), ("--memory", "fast"), ("--backend", "gloo")],
)
def test_a_bad_value_is_quoted_back(flags):
    assert flags[1].split(",")[-1] in run(BENCH, *flags, expect=2).stderr


def test_describes_the_build():
    facts = dict(line.split(": ", 1) for line in run(BENCH, "--describe").stdout.splitlines())
    for plugin, name in (("mpi", "MPI"), ("cuda", "NCCL")):
        built = (BIN.parent / "lib" / f"liballstep_{plugin}.so").exists()
        assert (name.lower() in facts["backends"]) == built
        assert any(letter.isdigit() for letter in facts[name]) == built
