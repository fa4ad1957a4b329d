"""Writes config-file jobs, runs them with the allstep command, and reads their results."""

import contextlib
import csv
import json
import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.programs import ALLSTEP, TEST_BIN, poll, run, started

PROBE = TEST_BIN / "probe_task"
DEFAULTS = {
    "model.name": "mlp",
    "data.format": "npy",
    "data.path": "data",
    "train.device": os.environ.get("ALLSTEP_DEVICE", "cpu"),
    "output.dir": "out",
}


def save_arrays(folder, shape=(6,), classes=3, train=43, test=17, seed=0):
    """Saves classes that can be learnt, and returns the arrays by name."""
    random = np.random.default_rng(seed)
    centres = random.normal(size=(classes, *shape))
    arrays = {}
    for part, size in (("train", train), ("test", test)):
        labels = random.permutation(np.arange(size) % classes)
        arrays[f"{part}_x"] = (centres[labels] + random.normal(size=(size, *shape))).astype("f4")
        arrays[f"{part}_y"] = labels
    write_arrays(folder, arrays)
    return arrays


def write_arrays(folder, arrays):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)


def wait_for(condition, what, deadline=90):
    return poll(condition, deadline, lambda: f"gave up waiting for {what}")


def read_csv(file):
    with open(file, newline="", encoding="utf-8") as rows:
        return list(csv.DictReader(rows))


def largest_difference(weights, others):
    assert sorted(weights) == sorted(others)
    return np.max([np.abs(weights[name] - np.asarray(others[name])).max() for name in weights])


def assert_same_records(records, expected):
    assert len(records) == len(expected)
    for record, other in zip(records, expected, strict=True):
        assert record["event"] == other["event"]
        assert record | {"event": 0} == pytest.approx(other | {"event": 0}, rel=0, abs=1e-9)


class Job:
    """A config in `folder`, made of dotted keys. A value of None leaves a default key out."""

    def __init__(self, folder, keys=None, name="job"):
        self.keys = {k: v for k, v in {**DEFAULTS, **(keys or {})}.items() if v is not None}
        self.config = folder / f"{name}.toml"
        self.out = folder / self.keys["output.dir"]
        lines = (f"{key} = {json.dumps(value, default=str)}\n" for key, value in self.keys.items())
        self.config.write_text("".join(lines))

    def twin(self, name, keys=None):
        """The same job with an output folder of its own."""
        return Job(
            self.config.parent,
            {**dict.fromkeys(DEFAULTS), **self.keys, "output.dir": name, **(keys or {})},
            name,
        )

    def words(self, command, ranks, arguments):
        """An argument such as train.epochs=2 gets its --set."""
        words = [ALLSTEP, command, self.config, "-n", ranks]
        for word in arguments:
            words += (
                ["--set", word]
                if isinstance(word, str) and "=" in word and word[0] != "-"
                else [word]
            )
        return words

    def run(self, command, *arguments, ranks=2, **options):
        return run(*self.words(command, ranks, arguments), **options)

    def train(self, *arguments, **options):
        return self.run("train", *arguments, **options)

    def start(self, *arguments, ranks=2, **options):
        return started(*self.words("train", ranks, arguments), **options)

    def refusal(self, command, *arguments, **options):
        """Expects one message and exit code 2, and returns the message."""
        message = self.run(command, *arguments, expect=2, **options).stderr
        assert message.startswith("allstep: ") and message.count("allstep: ") == 1, message
        return message

    def weights(self):
        return load_file(self.out / "model.safetensors")

    def model_bytes(self):
        return (self.out / "model.safetensors").read_bytes()

    def records(self, event=None):
        """The lines of metrics.jsonl, without their timings."""
        records = map(json.loads, (self.out / "metrics.jsonl").read_text().splitlines())
        return [
            {name: value for name, value in record.items() if name != "samples_per_second"}
            for record in records
            if event in (None, record["event"])
        ]

    def logged_step(self):
        """Of a job that may be running."""
        with contextlib.suppress(FileNotFoundError), open(self.out / "metrics.jsonl", "rb") as log:
            log.seek(max(log.seek(0, 2) - 1000, 0))
            lines = log.read().split(b"\n")
            if len(lines) > 2:
                return json.loads(lines[-2])["step"]
        return 0

    def saved_steps(self):
        manifests = self.out.glob(f"checkpoints/step-{'[0-9]' * 9}/manifest.json")
        return sorted(int(manifest.parent.name.removeprefix("step-")) for manifest in manifests)

    def wait_for_step(self, step):
        wait_for(lambda: self.logged_step() >= step, f"step {step}")

    def processes(self):
        """The command line of each live process that names this job's config, by its id."""
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                words = (entry / "cmdline").read_bytes().split(b"\0")
                if bytes(self.config) in words:
                    found[int(entry.name)] = words
        return found

    def workers(self):
        return sorted(
            pid
            for pid, words in self.processes().items()
            if any(
                word.endswith((b"allstep-train", b"worker.py", b"probe_task")) for word in words[:3]
            )
        )


def probe_job(folder, keys=None):
    """A job of probe_task.cpp, with 10 steps in an epoch."""
    built_in = dict.fromkeys(("model.name", "data.format", "data.path"))
    return Job(folder, {**built_in, "task.program": PROBE, "train.batch_size": 4, **(keys or {})})
