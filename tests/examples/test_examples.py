import pytest
from support.hardware import launch
from support.programs import BIN, run

NAMES = [
    "angular_margin",
    "captioning",
    "detection",
    "learnable_loss",
    "recurrent_state",
    "seq2seq",
]


def train(name, ranks, *arguments):
    """The lines before the last, and the loss."""
    program = BIN / "examples" / name
    result = run(*launch(ranks, program, *arguments))
    *report, last = result.stdout.splitlines()
    word, loss = last.split()
    assert word == "loss"
    return report, float(loss)


@pytest.mark.short
@pytest.mark.parametrize("name", NAMES)
def test_any_number_of_ranks_equals_one_process(name):
    report, loss = train(name, 1, "--steps", 25)
    for ranks in (2, 3):
        assert train(name, ranks, "--steps", 25) == (report, pytest.approx(loss, rel=1e-9))


@pytest.mark.parametrize("name", NAMES)
def test_a_default_run_halves_the_held_out_loss(name):
    assert 0 < train(name, 2)[1] < train(name, 1, "--steps=0")[1] / 2


def test_a_bad_argument_gets_the_usage():
    assert (
        "--steps N"
        in run(*launch(1, BIN / "examples" / NAMES[0], "--steps", "many"), expect=2).stderr
    )
