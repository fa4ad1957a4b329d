"""What reaches the console and the log files."""

import contextlib
import fcntl
import os
import select
import signal
import struct
import subprocess
import termios
import time

import pytest
from launcher.helpers import LONG_GRACE, launch, shell, state, wait_until
from support.programs import started

BOTH_STREAMS = "echo out $RANK; echo err $RANK >&2"


def test_lines_stay_whole_and_none_is_lost():
    script = """
    [ $RANK -ge 2 ] && exec >&2
    for i in $(seq 500); do printf "$RANK "; printf "$i "; echo $RANK; done"""
    lines = launch(script, "-n", 4, stderr=subprocess.STDOUT).stdout.splitlines()
    assert len(lines) == 2000
    for rank in range(4):
        own = [line for line in lines if line.startswith(f"{rank} ")]
        assert own == [f"{rank} {i} {rank}" for i in range(1, 501)]


def test_a_line_written_slowly_is_not_broken_into(tmp_path):
    script = """
    if [ $RANK = 0 ]; then printf half; touch a; until [ -e b ]; do sleep 0.01; done; echo ' whole'
    else until [ -e a ]; do sleep 0.01; done; sleep 0.1; echo other; touch b; fi"""
    lines = launch(script, "-n", 2, cwd=tmp_path).stdout.splitlines()
    assert sorted(lines) == ["half whole", "other"]


def test_one_workers_bytes_pass_unchanged(tmp_path):
    content = bytes(range(256)) * 999 + b"a\r\nb\r\r" + b"x" * 3_000_000 + b"no line end"
    (tmp_path / "in").write_bytes(content)
    with (tmp_path / "in").open() as source, (tmp_path / "out").open("w") as sink:
        launch("cat", stdin=source, stdout=sink)
    assert (tmp_path / "out").read_bytes() == content


def test_unfinished_last_lines_are_kept_apart():
    assert launch("printf end", "-n", 3).stdout == "end\nend\nend"


def test_prefix_and_rank_filter():
    template = ("--log-line-prefix-template", "${role_name}/${rank}/${local_rank} %s: ")
    result = launch(BOTH_STREAMS, "-n", 3, "--role=r", *template, "--local-ranks-filter", "2")
    assert (result.stdout, result.stderr) == ("r/2/2 %s: out 2\n", "r/2/2 %s: err 2\n")


def test_a_hidden_ranks_failure_is_still_quoted():
    script = "[ $RANK = 0 ] || { echo my last words >&2; exit 3; }"
    result = launch(script, "-n", 2, "--local-ranks-filter", 0, expect=3)
    assert result.stderr.count("my last words") == 1


def test_files_have_torchruns_layout(tmp_path):
    flags = ("-n", 2, "--log-dir", tmp_path / "my logs é", "--rdzv-id", "../job", "-r", "0:3")
    flags += ("-t", "1:1", "--duplicate-stdout-filters", "nothing,t 1")
    result = launch(BOTH_STREAMS + '; echo {} >"$TORCHELASTIC_ERROR_FILE"', *flags)
    assert (result.stdout, result.stderr) == ("[default1]:out 1\n", "err 1\n")
    (attempt,) = tmp_path.glob("my logs é/.._job_*/attempt_0")
    files = {str(path.relative_to(attempt)): path.read_text() for path in attempt.rglob("*.*")}
    assert files == {
        "0/stdout.log": "out 0\n",
        "0/stderr.log": "err 0\n",
        "0/error.json": "{}\n",
        "1/stdout.log": "out 1\n",
        "1/error.json": "{}\n",
        "filtered_stdout.log": "[default1]:out 1\n",
    }


def test_an_unusable_log_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    result = launch("echo started", "--log-dir", tmp_path / "file/logs", expect=2)
    assert "cannot write logs in" in result.stderr and not result.stdout


def test_a_full_disk_does_not_end_the_job():
    with open("/dev/full", "w") as full:
        result = launch("seq 100000; echo done >&2", stdout=full)
    assert "done" in result.stderr and result.stderr.count("No space left") == 1


def test_a_reader_that_goes_away_does_not_end_the_job():
    with started(*shell("seq 500000; echo done >&2", "-n", 2)) as process:
        process.stdout.close()
        assert process.wait(60) == 0
        assert process.stderr.read() == "done\ndone\n"


def test_a_slow_reader_gets_everything():
    with started(*shell("seq 200000; exit 5")) as process:
        time.sleep(0.2)
        out, _ = process.communicate(timeout=60)
    assert process.returncode == 5
    assert out.split() == [str(number) for number in range(1, 200001)]


def bytes_written(pid):
    with open(f"/proc/{pid}/io") as file:
        return int(dict(line.split(": ") for line in file)["wchar"])


@pytest.mark.parametrize("event", ["failure", "signal"])
def test_a_stuck_reader_holds_up_writers_but_not_supervision(start, tmp_path, event):
    grace = LONG_GRACE if event == "failure" else ("--shutdown-timeout", 0.2)
    with (tmp_path / "errors").open("w") as errors:
        command = shell("echo ready $$ >&2; exec yes", "-n", 2, *grace)
        job = start(*command, stdout=subprocess.PIPE, stderr=errors)
    job.log = tmp_path / "errors"
    pids = job.pids(2)
    wait_until(lambda: sum(map(bytes_written, pids)) > 256 << 10)
    time.sleep(0.2)
    assert sum(map(bytes_written, pids)) < 2 << 20
    if event == "failure":
        os.kill(pids[0], signal.SIGKILL)
        assert "SIGKILL" in job.lines("allstep: rank")[0]
        job.process.stdout.read()
        job.end(137)
    else:
        job.signal(signal.SIGTERM)
        job.end(143)
    assert not any(map(state, pids))


def read_until(descriptor, wanted):
    seen = bytearray()

    def arrived():
        while select.select([descriptor], [], [], 0)[0] and (chunk := os.read(descriptor, 4096)):
            seen.extend(chunk)
        return wanted in seen

    wait_until(arrived, lambda: seen)
    return bytes(seen)


def test_a_progress_bar_is_live_through_a_pipe():
    with started(*shell(r"printf '\r10%%'; exec sleep 600")) as process:
        assert read_until(process.stdout.fileno(), b"10%") == b"\r10%"


def test_a_progress_bar_is_live_on_a_terminal(tmp_path):
    def resize(columns):
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 30, columns, 0, 0))

    script = r"""
    if [ $RANK = 1 ]; then until [ -e go ]; do sleep 0.01; done; echo a message; exit; fi
    bar() { [ -t 1 ] && printf '\rbar %s' "$(stty size <&2)" >&2; }
    trap bar WINCH; bar; while :; do sleep 600 & wait; done"""
    with contextlib.ExitStack() as stack:
        screen, terminal = os.openpty()
        stack.callback(os.close, screen)
        stack.callback(os.close, terminal)
        resize(120)
        streams = {"stdout": terminal, "stderr": terminal, "cwd": tmp_path}
        process = stack.enter_context(started(*shell(script, "-n", 2), **streams))
        assert read_until(screen, b"120") == b"\rbar 30 120"
        (tmp_path / "go").touch()
        assert read_until(screen, b"120") == b"\r\x1b[Ka message\r\n\rbar 30 120"
        resize(77)
        process.send_signal(signal.SIGWINCH)
        assert read_until(screen, b"77") == b"\rbar 30 77"
