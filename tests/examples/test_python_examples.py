"""The scripts of examples/python, the tutorial that is made of three of them, and help(allstep)."""

import difflib
import pydoc
import re
import shlex
import shutil
import sys
import textwrap
from pathlib import Path

import allstep
import pytest
import torch
from support.programs import ALLSTEP, SOURCE, run, warm_start

EXAMPLES = SOURCE / "examples" / "python"
OBSERVE = Path(__file__).with_name("observe.py")
PAGE = (SOURCE / "docs" / "tutorial.md").read_text()
TUTORIAL = ["single_gpu.py", "data_parallel.py", "resumable.py"]
OTHERS = sorted({file.name for file in EXAMPLES.glob("*.py")} - set(TUTORIAL))
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
NUMBER = r"-?\d+\.\d+"


@pytest.fixture(scope="module")
def warm():
    with warm_start("torch._dynamo", "torchvision") as words:
        yield words


def blocks(language, text=PAGE):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def source(name):
    return (EXAMPLES / name).read_text()


def patched(script, diffs):
    for hunk in (hunk for diff in diffs for hunk in diff.split("@@\n")):
        old, new = (
            "".join(line[1:] for line in hunk.splitlines(True) if line[0] != other)
            for other in "+-"
        )
        assert script.count(old) == 1, old
        script = script.replace(old, new)
    return script


def assert_shows(shown, printed):
    """The page leaves lines out with "...", and its figures may be rounded otherwise."""
    pattern = f"({NUMBER})".join(map(re.escape, re.split(NUMBER, shown)))
    found = re.fullmatch(pattern.replace(re.escape("...\n"), "(?:.*\n)*?"), printed)
    assert found, printed
    expected = [*map(float, re.findall(NUMBER, shown))]
    assert [*map(float, found.groups())] == pytest.approx(expected, rel=0.01)


def train(warm, folder, script, ranks, *flags):
    """What the script prints in float64, and what observe.py has saved of it."""
    folder.mkdir(exist_ok=True)
    command = [ALLSTEP, "run", "-n", ranks, *warm, OBSERVE, EXAMPLES / script, *flags]
    return run(*command, cwd=folder).stdout, torch.load(folder / "trained.pt")


def assert_same_model(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


def test_the_page_shows_the_real_scripts_and_their_differences():
    port, resuming = PAGE.split("\n## Resuming\n")
    assert blocks("python") == [source("single_gpu.py")]
    assert patched(source("single_gpu.py"), blocks("diff", port)) == source("data_parallel.py")
    assert patched(source("data_parallel.py"), blocks("diff", resuming)) == source("resumable.py")


def test_the_port_changes_at_most_ten_lines():
    before, after = (source(name).splitlines() for name in TUTORIAL[:2])
    edits = difflib.SequenceMatcher(None, before, after).get_opcodes()
    changed = sum(max(i2 - i1, j2 - j1) for kind, i1, i2, j1, j2 in edits if kind != "equal")
    assert changed <= 10
    assert f"changing {changed} lines" in PAGE
    assert "allstep" not in source("single_gpu.py")


def test_the_page_links_to_every_example():
    assert len(OTHERS) >= 5
    assert [name for name in TUTORIAL + OTHERS if f"/examples/python/{name})" not in PAGE] == []


def test_the_commands_of_the_page_print_what_it_shows(warm, tmp_path):
    """The port is started just as the page says, and the others from the warm server."""
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    commands = re.findall(r"```sh\n(.*)\n```(?:\n\n```text\n([^`]*)```)?", PAGE)
    assert len(commands) == len(blocks("sh")) == 4
    for command, shown in commands:
        program, *flags, script = shlex.split(command)
        start = [] if command.startswith("allstep run") and shown else warm
        words = [{"python": sys.executable, "allstep": ALLSTEP}[program], *flags, *start, script]
        printed = run(*words, cwd=tmp_path, env=NO_GPU).stdout
        if shown:
            assert_shows(shown, printed)
        else:
            assert float(re.findall(rf"accuracy ({NUMBER})%", printed)[-1]) > 90


def test_verify_finds_the_mistake_that_the_page_suggests(warm, tmp_path):
    (mistake,) = re.findall(r"add `(.*?)` before the line that computes the loss", PAGE)
    script = source("data_parallel.py").replace(" loss = F", f" {mistake}\n        loss = F")
    (tmp_path / "data_parallel.py").write_text(script)
    report = run(ALLSTEP, "verify", *warm, "data_parallel.py", cwd=tmp_path, expect=1).stdout
    assert_shows(blocks("text")[-1], report)


@pytest.fixture(scope="module")
def port(warm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("port")
    return folder, *train(warm, folder, "data_parallel.py", 3)


def assert_single_process_agrees(warm, folder, script, port):
    """The script has no allstep code. It is only given the order in which the port has shuffled."""
    ports_folder, printed, trained = port
    command = [sys.executable, *warm, OBSERVE, script, f"--order={trained['seed']}"]
    assert run(*command, cwd=folder, env=NO_GPU).stdout == printed
    assert_same_model(torch.load(ports_folder / "model.pt"), torch.load(folder / "model.pt"))


def test_the_port_prints_and_saves_what_the_single_process_does(warm, port, tmp_path):
    assert_single_process_agrees(warm, tmp_path, EXAMPLES / "single_gpu.py", port)


def test_so_it_does_if_last_batches_leave_ranks_without_samples(warm, tmp_path):
    for name in TUTORIAL[:2]:
        script = source(name).replace("1500", "706").replace("[1200, 300]", "[577, 129]")
        (tmp_path / name).write_text(script)
    port = tmp_path / "port", *train(warm, tmp_path / "port", tmp_path / "data_parallel.py", 3)
    assert_single_process_agrees(warm, tmp_path, tmp_path / "single_gpu.py", port)


def test_a_job_that_is_killed_resumes_on_other_ranks_to_the_same_model(warm, port, tmp_path):
    _, whole, trained = port
    doomed = [*warm, OBSERVE, EXAMPLES / "resumable.py", "--kill-after=35"]
    assert run(ALLSTEP, "run", "-n", 2, *doomed, cwd=tmp_path, expect=None).returncode != 0
    printed, _ = train(warm, tmp_path, "resumable.py", 3)
    # The checkpoint of step 30 may not have been written yet.
    assert printed in (whole[whole.index("step 30") :], whole[whole.index("epoch 1") :])
    assert_same_model(torch.load(tmp_path / "model.pt"), trained["model"])
    printed, finished = train(warm, tmp_path, "resumable.py", 1)
    assert printed == ""
    assert_same_model(finished["model"], trained["model"])


@pytest.mark.parametrize("script", [*TUTORIAL[1:], *OTHERS])
def test_it_passes_verify(warm, script, tmp_path):
    report = run(ALLSTEP, "verify", *warm, EXAMPLES / script, cwd=tmp_path).stdout
    assert report.startswith("2 ranks equal one process")


@pytest.mark.parametrize("script", OTHERS)
def test_it_learns_and_three_ranks_equal_one(warm, script, tmp_path):
    printed, trained = train(warm, tmp_path / "one", script, 1)
    losses = [*map(float, re.findall(rf"^epoch \d+: loss ({NUMBER})", printed, re.MULTILINE))]
    assert losses[-1] < 0.7 * losses[0]
    printed_by_three, trained_by_three = train(warm, tmp_path / "three", script, 3)
    assert printed_by_three == printed
    assert_same_model(trained_by_three["model"], trained["model"])


def test_help_opens_with_an_example_that_runs(warm, tmp_path):
    text = pydoc.render_doc(allstep, renderer=pydoc.plaintext)
    example = re.search(r"^ {8}import allstep\n(?:(?: {8}.*| *)\n)+", text, re.MULTILINE)
    assert text.count("\n", 0, example.start()) < 12
    (tmp_path / "train.py").write_text(textwrap.dedent(example[0]))
    word, loss = run(ALLSTEP, "run", "-n", 4, *warm, "train.py", cwd=tmp_path).stdout.split()
    assert word == "loss" and float(loss) < 0.1  # It begins at about 8.
