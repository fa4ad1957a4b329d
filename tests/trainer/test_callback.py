"""output.callback gets each line of metrics.jsonl once, and cannot harm the job."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest
from support.programs import SOURCE
from trainer.jobs import Job, assert_same_records, save_arrays, wait_for

TRACKER = """
import json, os, re, time
from pathlib import Path

HERE = Path(__file__).parent

def note(**fields):
    with open(HERE / "seen.jsonl", "a") as file:
        print(json.dumps(fields), file=file)

class Noting:
    def __init__(self, job):
        self.job = job

    def __call__(self, line):
        lr, folder = self.job.config["optimizer.lr"], str(self.job.folder)
        note(line=line, run=self.job.id, lr=lr, folder=folder, rank=os.environ["RANK"])

def faulty(line):
    note(line=line)
    if line["step"] in (1, 2):
        raise ConnectionError(f"down at {line['step']}")
    if line["step"] == 3:
        os._exit(9)
    if line["step"] == 4:
        re.match("(a*)*b", "a" * 99)  # Never returns, and holds the GIL.

def stuck(line):
    note(line=line)
    time.sleep(1000)
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHON_EXEC", sys.executable)
    save_arrays(tmp_path / "data")
    (tmp_path / "track.py").write_text(TRACKER)
    keys = {"model.hidden": 4, "train.batch_size": 8, "output.log_every": 1}
    return Job(tmp_path, {**keys, "output.callback": "track.py:Noting"})


def seen(job):
    file = job.config.with_name("seen.jsonl")
    return [*map(json.loads, file.read_text().split("\n")[:-1])] if file.exists() else []


def untimed(calls):
    return [{k: v for k, v in it["line"].items() if k != "samples_per_second"} for it in calls]


def kill_rank_zero_between_calls(job):
    job.wait_for_step(job.logged_step() + 12)
    workers = job.workers()
    for worker in workers:
        os.kill(worker, signal.SIGSTOP)

    def lines(name):
        return (job.out / name).read_text().count("\n")

    wait_for(lambda: lines("callback.log") > lines("metrics.jsonl"), "the callback to catch up")
    for worker in workers:
        is_first = b"RANK=0" in Path(f"/proc/{worker}/environ").read_bytes().split(b"\0")
        os.kill(worker, signal.SIGKILL if is_first else signal.SIGCONT)


def test_each_line_comes_once_through_a_crash_an_extension_and_a_restart(job):
    # With no checkpoint but its last, the job goes back to step 3 and writes its lines again.
    job = job.twin("rare", {"checkpoint.every_steps": 1e9, "eval.every_steps": 1e9})
    job.train("train.max_steps=3", ranks=1)
    with job.start("train.max_steps=1e9") as running:
        kill_rank_zero_between_calls(job)
        running.communicate(timeout=60)
    end = job.logged_step() + 9
    assert "from step 3 " in job.train(f"train.max_steps={end}").stdout
    assert "already finished" in job.train(f"train.max_steps={end}", ranks=1).stdout
    calls = seen(job)
    assert untimed(calls) == job.records()
    facts = {(it["run"], it["lr"], it["folder"], it["rank"]) for it in calls}
    assert facts == {(calls[0]["run"], 0.001, str(job.out), "0")}

    job.train("--restart", ranks=1)
    again = seen(job)[len(calls) :]
    assert untimed(again) == job.records() and again[0]["run"] != calls[0]["run"]


def test_the_next_rank_takes_over_from_a_lost_rank_zero(job):
    endless = ("train.max_steps=1e9", "checkpoint.every_steps=1e9")
    with job.start(*endless, "train.dtype=float64", "--min-ranks", 1) as running:
        wait_for(lambda: seen(job), "the first line")
        kill_rank_zero_between_calls(job)
        wait_for(lambda: seen(job)[-1]["rank"] == "1", "a line on the other rank")
        running.terminate()
        running.communicate(timeout=60)
    calls = seen(job)
    # The rank that is left may write the last line again, with its sums in another order.
    assert_same_records(untimed(calls), job.records()[: len(calls)])
    assert calls[0]["run"] == calls[-1]["run"]


def test_a_callback_that_raises_crashes_or_hangs_is_reported_and_gets_the_other_lines(job):
    keys = ("output.callback=" + str(job.config.with_name("track.py:faulty")), "train.max_steps=6")
    errors = job.train(*keys, "output.callback_timeout=2").stderr
    errors += job.train(*keys, ranks=1).stderr
    assert untimed(seen(job)) == job.records()
    assert errors.count("ConnectionError: down at") == 1
    assert "line of step 3. The job goes on.\nIts process ended with the status 9" in errors
    assert "line of step 4. The job goes on" in errors and "has failed on 4 lines" in errors


def test_the_job_never_waits_for_a_callback_and_stops_in_time(job):
    stuck = "output.callback=" + str(job.config.with_name("track.py:stuck"))
    with job.start(stuck, "train.max_steps=1e9", "output.callback_timeout=1") as running:
        wait_for(lambda: len(seen(job)) > 1, "the callback to be started again")
        job.wait_for_step(100)
        running.terminate()
        errors = running.communicate(timeout=60)[1]
    assert running.returncode == 75, errors
    assert "did not return within output.callback_timeout" in errors and " in stuck" in errors
    assert re.search(r"has not had \d+ lines yet", errors)


def test_a_wrong_name_is_named(job):
    assert "there is no file" in job.refusal("train", "output.callback=absent.py:log")
    assert "must be FILE.py:NAME" in job.refusal("train", "output.callback=track.py")
    misspelt = "output.callback=" + str(job.config.with_name("track.py:noting"))
    assert "no attribute 'noting'" in job.run("check", misspelt, ranks=1, expect=2).stderr
    errors = job.train(misspelt, ranks=1).stderr
    assert "no attribute 'noting'" in errors and "has not had 7 lines yet" in errors
    job.run("check", ranks=1)
    job.train(ranks=1)
    assert untimed(seen(job)) == job.records()


def test_the_manuals_mlflow_callback_goes_on_in_its_run(job, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (SOURCE / "docs/trainer.md").read_text(), re.DOTALL)
    (tmp_path / "track.py").write_text(next(it for it in blocks if "import mlflow" in it))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("DO_NOT_TRACK", "true")
    job = job.twin("tracked", {"output.callback": "track.py:MLflow", "output.callback_timeout": 90})
    for epochs in (1, 2):
        assert "allstep: warning" not in job.train(f"train.epochs={epochs}", cwd=tmp_path).stderr
    (stored,) = (tmp_path / "store").glob("*/*/metrics")
    assert (stored.parent / "params/optimizer.lr").read_text() == "0.001"
    for event, name in (("train", "loss"), ("eval", "f1")):
        rows = [row.split() for row in (stored / event / name).read_text().splitlines()]
        expected = [(record[name], record["step"]) for record in job.records(event)]
        assert [(float(row[1]), int(row[2])) for row in rows] == expected
