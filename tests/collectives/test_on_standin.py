"""The NCCL backend below LibTorch's tensors, in jobs on the stand-in device."""

import re
import sys
from pathlib import Path

import pytest
from support.hardware import launch
from support.programs import run


def job(name, ranks=2):
    return run(*launch(ranks, sys.executable, Path(__file__).with_name("standin_jobs.py"), name))


@pytest.mark.parametrize(("name", "sums"), [("registered", 4), ("one_rank_cannot_register", 0)])
def test_buckets_are_registered_on_all_ranks_or_none_and_outlive_their_group(name, sums):
    assert job(name).stdout.splitlines() == [f"{sums} [[1.0, 1.0, 1.0]]"] * 2


def test_the_program_may_pass_a_buckets_memory_on_only_some_ranks():
    assert job("registered_beside_other_memory").stdout.splitlines() == ["[[2.0, 2.0, 2.0]]"] * 4


def test_a_bfloat16_wire_sums_in_float32_where_nccl_would_round_at_each_rank():
    assert job("narrow_sums", ranks=3).stdout.splitlines() == ["[256.0, 258.0, 258.0]"] * 3


def test_a_void_result_follows_a_warning_holds_nan_and_fails_the_next_call():
    result = job("void_results")
    assert re.findall(r"are void|\d+ of \d+ are NaN", result.stderr) == [
        "are void",
        "16384 of 16384 are NaN",
        "are void",
        "16384 of 1048576 are NaN",
    ]
    assert result.stdout.splitlines() == ["the next call blames rank 1"] * 2
