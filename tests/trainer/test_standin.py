"""What the trainer asks of a device, as the stand-in counts it."""

import json
import re

from trainer.jobs import probe_job


def test_one_stream_serves_all_epochs_and_evaluations(tmp_path):
    job = probe_job(tmp_path, {"train.epochs": 3})
    output = job.train().stdout
    assert [record["streams_taken"] for record in job.records()] == [0] * 6
    assert re.search(r"30 steps in .*: [1-9].* samples/s\nexposed to communication: ", output)
    first = json.loads((job.out / "metrics.jsonl").read_text().splitlines()[0])
    assert first["samples_per_second"] > 0
