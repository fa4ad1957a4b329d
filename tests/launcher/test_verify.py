"""What `allstep verify` does with any program: its sandbox, its flags and its ends."""

import re
import signal

import pytest
from support.programs import ALLSTEP, poll, run, started

WRITER = (
    "echo new >kept; cat kept; mkdir made && echo made >made/file && cat made/file; "
    'rm -r old; echo far >"$1/file" && cat "$1/file"; true'
)
AS_A_USER = ["unshare", "--map-user=1000", "--map-group=1000"]
# A process whose user has no id in its namespace can make no further namespace.
WITHOUT_NAMESPACES = ["unshare", "--user"]


@pytest.fixture
def job(tmp_path):
    """A working directory with a file and a folder, beside an empty one for $TMPDIR."""
    for folder in ("job, with:signs/old", "far", "temporary"):
        (tmp_path / folder).mkdir(parents=True)
    here = tmp_path / "job, with:signs"
    (here / "kept").write_text("kept\n")
    (here / "old/file").write_text("old\n")
    before = sorted(tmp_path.rglob("*"))
    yield {"cwd": here, "env": {"TMPDIR": str(tmp_path / "temporary")}}
    assert sorted(tmp_path.rglob("*")) == before
    assert (here / "kept").read_text() == "kept\n"


@pytest.mark.parametrize("prefix", [[], AS_A_USER])
def test_a_program_finds_what_it_wrote_and_nobody_else_does(job, tmp_path, prefix):
    result = run(
        *prefix, ALLSTEP, "verify", "sh", "-c", WRITER, "-", tmp_path / "far", expect=2, **job
    )
    assert result.stdout.endswith("allstep's adapters.\n  | new\n  | made\n  | far\n")


def test_without_namespaces_writing_fails(job, tmp_path):
    command = [ALLSTEP, "verify", "sh", "-c", f"{WRITER}; false", "-", tmp_path / "far"]
    report = run(*WITHOUT_NAMESPACES, *command, expect=2, **job).stdout
    for name in ("kept", "made", "old/file", "far/file"):
        assert re.search(f"{name}.?: Permission denied", report)
    assert "forbids mount namespaces" in report


def test_hidden_files_are_absent(job):
    report = run(ALLSTEP, "verify", "--hide", "kept,old,none", "find", ".", expect=2, **job).stdout
    assert report.endswith("adapters.\n  | .\n  | ./old\n")
    command = [*WITHOUT_NAMESPACES, ALLSTEP, "verify", "--hide", "kept", "true"]
    assert "--hide needs" in run(*command, expect=2, **job).stderr


def test_a_program_that_takes_no_step_is_stopped(job):
    job["env"]["ALLSTEP_TIMEOUT"] = "0.5"
    report = run(ALLSTEP, "verify", "sleep", 600, expect=2, **job).stdout
    assert "no step of a Replica has ended in 1 s" in report


def test_a_signal_leaves_nothing_behind(job, tmp_path):
    with started(ALLSTEP, "verify", "sh", "-c", "echo up; exec sleep 600", **job) as process:

        def is_up():
            return any(file.read_text() for file in tmp_path.glob("temporary/*/reference/output"))

        poll(is_up, 60, lambda: "the program has not started")
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130


def test_logs_are_handed_over(tmp_path):
    run(ALLSTEP, "verify", "--log-dir", tmp_path, "-r", 1, "echo", "--steps", expect=2)
    assert [file.read_text() for file in tmp_path.glob("reference*/*/0/stdout.log")] == [
        "--steps\n"
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "allstep verify needs a PROGRAM"),
        (["-n", 1, "true"], "-n 2 or more"),
        (["--steps", 1, "true"], "--steps must be a whole number from 2"),
        (["--steps"], "--steps needs a value"),
        (["absent.py"], "no such file"),
    ],
)
def test_bad_use_cannot_tell(words, message):
    assert message in run(ALLSTEP, "verify", *words, expect=2).stderr
