"""A library loop that loses ranks at chosen places ends as one undisturbed process does."""

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.hardware import launch
from support.programs import TEST_BIN, run, started
from trainer.jobs import largest_difference, wait_for

SURVIVOR = TEST_BIN / "survivor"
STOPPED, TOO_FEW, KILLED = 75, 69, 137


def survive(folder, style, faults, *flags, ranks=3, **options):
    folder.mkdir(exist_ok=True)
    result = run(*launch(ranks, SURVIVOR, folder, style, *faults, flags=flags), **options)
    assert all((folder / fault).exists() for fault in faults if "throw" not in fault), result.stderr
    return result


def assert_undisturbed(folder, style):
    calm = folder / "calm"
    calm.mkdir()
    run(SURVIVOR, calm, style)
    result, expected = (load_file(where / "result.safetensors") for where in (folder, calm))
    assert largest_difference(result, expected) < 1e-9
    assert np.all(result["seen"] == 8) and len(result["history"]) == 8 * 3


# An epoch has 5 steps, every fourth is saved, and every eleventh overflows.
@pytest.mark.parametrize(
    ("style", "faults"),
    [
        ("own", "1:forward:0 6:start:1 8:save:0 11:update:1 15:evaluation:0 20:update:0 40:end:0"),
        ("stock,clip", "3:backward:0 3:recovery:1 12:update:1 16:forward:0"),
        ("twice", "2:second:0 9:second:1"),
        ("copies,seldom", "7:tail:0"),
        ("tail,late", "1:tail:2 8:tail:0 10:update:1"),
        ("late", "3:update:1 13:save:0"),
        ("seldom", "14:tail:1"),
    ],
)
def test_ranks_die_anywhere_and_are_replaced(tmp_path, style, faults):
    result = survive(tmp_path, style, faults.split(), "--min-ranks", 2, "--max-restarts", 20)
    assert "warning" not in result.stderr
    assert_undisturbed(tmp_path, style)


def test_the_rest_of_an_iteration_is_never_left_out(tmp_path):
    """Before its first collective after an update, a loop has shown no need for copies."""
    result = survive(tmp_path, "seldom", ["7:tail:0"], "--min-ranks", 1, expect=1)
    assert "cannot go back to the last commit()" in result.stderr
    run(SURVIVOR, tmp_path, "seldom")
    assert_undisturbed(tmp_path, "seldom")


@pytest.mark.parametrize(("least", "code"), [(1, STOPPED), (3, TOO_FEW)])
def test_the_survivors_save_if_a_rank_dies_while_the_job_stops(tmp_path, least, code):
    words = SURVIVOR, tmp_path, "own", "6:signal", "6:stopping:0"
    with started(*launch(3, *words, flags=("--min-ranks", least))) as job:
        wait_for((tmp_path / "6:signal").exists, "step 6")
        job.terminate()
        errors = job.communicate(timeout=60)[1]
    assert job.returncode == code and (tmp_path / "6:stopping:0").exists(), errors
    assert (tmp_path / "checkpoints/step-000000006/manifest.json").exists()
    run(SURVIVOR, tmp_path, "own")
    assert_undisturbed(tmp_path, "own")


def test_a_rank_that_is_lost_after_run_fails_the_job(tmp_path):
    survive(tmp_path, "own", ["40:after:1"], "--min-ranks", 1, ranks=2, expect=KILLED)


def test_a_frozen_rank_is_given_up_and_too_few_save_and_end(tmp_path):
    faults = ["6:forward:0:freeze", "14:backward:1"]
    options = {"env": {"ALLSTEP_TIMEOUT": "4"}, "expect": TOO_FEW}
    result = survive(tmp_path, "own", faults, "--min-ranks", 2, **options)
    assert "has saved step 13" in result.stderr
    assert (tmp_path / "checkpoints/step-000000013/manifest.json").exists()
    run(SURVIVOR, tmp_path, "own")
    assert_undisturbed(tmp_path, "own")


def test_a_mistake_ends_the_job_with_its_first_error(tmp_path):
    flags = "--min-ranks", 1, "--max-restarts", 5
    result = survive(tmp_path, "own", ["3:forward:1:throw"], *flags, expect=1)
    assert "a mistake in the program" in result.stderr and "going on" not in result.stderr
