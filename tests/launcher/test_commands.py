"""Which program each command starts, and with what."""

import os
import re
import shutil
import sys

import pytest
from launcher.helpers import launch
from support.programs import ALLSTEP, BUILD, SOURCE, run

FAKE_GPUS = {"LD_LIBRARY_PATH": str(BUILD / "tests/fake_driver")}
PRINT_ARGUMENTS = 'echo "${0##*/} ${WORLD_SIZE:-alone}$(printf " <%s>" "$@")"'


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def allstep(tmp_path):
    """A copy of the launcher, beside stand-ins for its companions."""
    for name in ("allstep-train", "allstep-bench"):
        script(tmp_path / "bin" / name, PRINT_ARGUMENTS)
    return shutil.copy(ALLSTEP, tmp_path / "bin")


def distinct_lines(*command, **options):
    return sorted(set(run(*command, **options).stdout.splitlines()))


def test_workers_get_their_places():
    names = "$RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $GROUP_RANK $MASTER_ADDR"
    result = launch(f"echo {names} x$ALLSTEP_SECRET", "-n", 2, env={"ALLSTEP_SECRET": "s"})
    assert sorted(result.stdout.splitlines()) == [f"{r} {r} 2 2 0 127.0.0.1 x" for r in (0, 1)]
    assert result.stderr == ""


def test_threads_are_divided_unless_the_user_chose():
    threads = "echo ${OMP_NUM_THREADS-unset}"
    assert launch(threads).stdout == "unset\n"
    (share,) = set(launch(threads, "-n", 2).stdout.split())
    assert 1 <= int(share) <= max(1, len(os.sched_getaffinity(0)) // 2)
    assert launch(threads, "-n", 2, env={"OMP_NUM_THREADS": "7"}).stdout == "7\n7\n"


def test_all_workers_get_one_hash_seed_unless_the_user_chose(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    assert launch("echo $PYTHONHASHSEED", "-n", 2).stdout == "0\n0\n"
    assert launch("echo $PYTHONHASHSEED", env={"PYTHONHASHSEED": "7"}).stdout == "7\n"


def test_pet_variables_are_defaults():
    env = {"PET_NPROC_PER_NODE": "3", "PET_ROLE": "reader", "PET_STANDALONE": "1"}
    assert launch("echo $ROLE_NAME", env=env).stdout == "reader\n" * 3
    assert launch("echo $ROLE_NAME", "--nproc_per_node=1", env=env).stdout == "reader\n"
    assert "PET_MODULE" in launch("true", env={"PET_MODULE": "yes"}, expect=2).stderr


def test_what_torchrun_ignores_is_accepted():
    result = launch("true", "--start-method", "fork", "--rdzv-conf", "join_timout=3,protocol=https")
    first, second = result.stderr.splitlines()
    assert "warning" in first and "did you mean join_timeout?" in first and "protocol" in second


def test_one_worker_for_each_gpu():
    assert launch("echo $WORLD_SIZE", env=FAKE_GPUS).stdout == "3\n" * 3
    assert launch("echo $WORLD_SIZE").stdout == "1\n"
    assert "no GPU found" in launch("true", "-n", "gpu", expect=2).stderr
    assert "needs a GPU" in launch("true", "--numa-binding", "node", expect=2).stderr


def test_virtual_local_rank():
    flags = ("echo $RANK $LOCAL_RANK $CUDA_VISIBLE_DEVICES", "--virtual-local-rank", "-n", 2)
    result = launch(*flags, env={"CUDA_VISIBLE_DEVICES": "5, 7"})
    assert sorted(result.stdout.splitlines()) == ["0 0 5", "1 0 7"]
    result = launch(*flags, env={"CUDA_VISIBLE_DEVICES": "5"}, expect=2)
    assert "no GPU for local rank 1" in result.stderr and not result.stdout


def test_arguments_stay_text():
    words = ["", "a b", "$HOME;`id`", "--help", "-n", "é\n"]
    result = run(ALLSTEP, "run", "printf", "<%s>", *words, "gpu${local_rank}")
    assert result.stdout == "".join(f"<{word}>" for word in [*words, "gpu0"])


def test_python_is_chosen_in_order(tmp_path):
    (tmp_path / "train.py").touch()
    env = {
        "PYTHON_EXEC": str(script(tmp_path / "first", PRINT_ARGUMENTS)),
        "ALLSTEP_PYTHON": str(script(tmp_path / "second", PRINT_ARGUMENTS)),
        "VIRTUAL_ENV": str(script(tmp_path / "venv/bin/python", PRINT_ARGUMENTS).parents[1]),
        "PATH": str(script(tmp_path / "path/python3", PRINT_ARGUMENTS).parent),
    }
    for variable, name in zip(list(env), ["first", "second", "python", "python3"], strict=True):
        result = run(ALLSTEP, "run", "train.py", "-x", env=env, cwd=tmp_path)
        assert result.stdout == f"{name} 1 <-u> <train.py> <-x>\n"
        env[variable] = ""


@pytest.mark.parametrize(
    "words", [["tool.py"], ["-m", "tool"], ["--run-path", "plain"], ["plain"], ["package"]]
)
def test_python_programs(tmp_path, words):
    (tmp_path / "package").mkdir()
    for name in ("tool.py", "plain", "package/__main__.py"):
        (tmp_path / name).write_text("import sys; print(__name__, sys.argv[1:])")
    result = run(ALLSTEP, "run", *words, "-m", env={"PYTHON_EXEC": sys.executable}, cwd=tmp_path)
    assert result.stdout == "__main__ ['-m']\n"


@pytest.mark.parametrize(
    ("program", "code", "message"),
    [
        ("missing.py", 127, "no such file"),
        ("missing", 127, "no such file here or on PATH"),
        ("./locked", 126, "chmod +x"),
        ("./windows", 127, "CRLF"),
        ("/", 126, "not a file"),
    ],
)
def test_a_program_that_cannot_start_gets_one_message(tmp_path, program, code, message):
    script(tmp_path / "locked", "true").chmod(0o644)
    script(tmp_path / "windows", "").write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    result = run(ALLSTEP, "run", "-n", 3, program, expect=code, cwd=tmp_path)
    assert message in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("train j --set a=1,2 --restart", "train 2 <j> <--set> <a=1,2> <--restart>"),
        ("train -n 3 j --max-restarts 2 --trace", "train 3 <j> <--trace>"),
        ("eval j --weights -n -n 1", "train 1 <--command> <eval> <j> <--weights> <-n>"),
        ("predict j --input a", "train 2 <--command> <predict> <j> <--input> <a>"),
        ("check j -n 4", "train alone <--command> <check> <j>"),
        ("init j --kind text", "train alone <--command> <init> <j> <--kind> <text>"),
        ("bench -n 3 --bytes 4,8 --json", "bench 3 <--bytes> <4,8> <--json>"),
    ],
)
def test_commands_start_their_programs(allstep, words, expected):
    assert distinct_lines(allstep, *words.split()) == ["allstep-" + expected]


def test_a_start_that_crashed_may_still_start_over(allstep, tmp_path):
    script(tmp_path / "bin/allstep-train", 'echo "$@"; exit 1')
    result = run(allstep, "train", "job.toml", "--restart", "-n", 1, "--max-restarts", 1, expect=1)
    assert result.stdout == "job.toml --restart\n" * 2


def test_the_config_chooses_the_program_and_the_device(allstep, tmp_path):
    script(tmp_path / "my job/tools/own", "echo own $WORLD_SIZE")
    script(tmp_path / "other", "echo other $WORLD_SIZE")
    (tmp_path / "my job/job.toml").write_bytes(b'\xef\xbb\xbf[task]\r\nprogram = "tools/own"\r\n')

    def train(*flags, **options):
        command = (allstep, "train", *flags, "my job/job.toml")
        return run(*command, env={**FAKE_GPUS, "HOME": str(tmp_path)}, cwd=tmp_path, **options)

    assert train().stdout == "own 3\n" * 3
    assert train("--set", "train.device=cpu").stdout == "own 2\n" * 2
    assert train("--set", "task.program=other", "-n", 1).stdout == "other 1\n"
    assert train('--set=task.program="~/other"', "-n", 1).stdout == "other 1\n"
    assert "task.program: there is no" in train("--set", "task.program=typo", expect=2).stderr


@pytest.mark.parametrize("speakers", ["true", "[ $RANK = 0 ]"])
def test_a_bad_config_gets_one_message(allstep, tmp_path, speakers):
    body = f"if {speakers}; then sleep 0.1; printf 'job.toml:3: bad\\n  key\\n' >&2; fi; exit 2"
    script(tmp_path / "bin/allstep-train", body)
    result = run(allstep, "train", "job.toml", "-n", 3, "--max-restarts", 2, expect=2)
    assert result.stderr == "job.toml:3: bad\n  key\n"


def test_doctor_reports_and_fails_when_a_check_does(allstep, tmp_path):
    report = run(allstep, "doctor", env=FAKE_GPUS).stdout
    for part in ("<--describe>", "2: Pretend GPU at ffff:a2:00.0", "memfd: works", "<--bytes>"):
        assert part in report
    assert "lo: 127.0.0.1" in report
    script(tmp_path / "bin/allstep-bench", '[ "$1" = --describe ]')
    assert "FAILED with code 1" in run(allstep, "doctor", expect=1).stdout


def test_help_version_and_completion():
    assert re.fullmatch(r"allstep \d+\.\d+\.\d+\n", run(ALLSTEP, "--version").stdout)
    assert "allstep doctor" in run(ALLSTEP, "--help").stdout
    assert "did you mean train?" in run(ALLSTEP, "trian", expect=2).stderr
    assert "needs a PROGRAM" in run(ALLSTEP, "run", expect=2).stderr
    completion = run(ALLSTEP, "run", "--print-completion", "bash").stdout
    ask = "COMP_WORDS=(allstep run --max); COMP_CWORD=2; _allstep; echo $COMPREPLY"
    assert run("bash", "-c", completion + ask).stdout == "--max-restarts\n"


def test_the_reference_has_every_flag():
    flags = set(re.findall(r"^  (?:-\w,|   ) (--[\w-]+)", run(ALLSTEP, "run", "-h").stdout, re.M))
    reference = (SOURCE / "docs/launcher.md").read_text()
    assert len(flags) > 30
    assert flags - set(re.findall(r"--[\w-]+", reference)) == set()
