"""What the trainer says and does about a slow rank."""

import json
import re

from trainer.jobs import probe_job


def test_a_slow_rank_is_named_and_then_spared_across_a_resume(tmp_path):
    job = probe_job(tmp_path, {"task.slow_rank": 1, "train.batch_size": 40, "eval.every_steps": 99})

    def train(epochs, balance):
        output = job.train(f"train.epochs={epochs}", f"distributed.balance={balance}").stdout
        latest = max((job.out / "checkpoints").glob("step-*/manifest.json"))
        saved = dict(json.loads(latest.read_text())["values"]["job"]["value"]["dict"])["shares"]
        return output, saved and dict(saved["dict"])["shares"]

    output, shares = train(5, "false")
    assert re.search(r"Rank 1 kept the others waiting .* Set distributed.balance = true", output)
    assert shares is None
    _, shares = train(17, "true")
    assert shares[1] < 0.4
    assert train(18, "true")[1] == shares
