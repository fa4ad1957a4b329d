"""A library loop that loses ranks at chosen places ends as one undisturbed process does."""

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.hardware import launch
from support.programs import TEST_BIN, run
from trainer.jobs import largest_difference

SURVIVOR = TEST_BIN / "survivor"
TOO_FEW = 69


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
        ("copies,tail", "4:tail:0 10:tail:1"),
    ],
)
def test_ranks_die_anywhere_and_are_replaced(tmp_path, style, faults):
    result = survive(tmp_path, style, faults.split(), "--min-ranks", 2, "--max-restarts", 20)
    assert "warning" not in result.stderr
    assert_undisturbed(tmp_path, style)


def test_a_collective_after_the_update_is_left_out_aloud(tmp_path):
    result = survive(tmp_path, "tail", ["7:tail:0", "10:tail:1"], "--min-ranks", 1)
    assert result.stderr.count("without the rest of that iteration") == 2
    assert_undisturbed(tmp_path, "tail")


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
