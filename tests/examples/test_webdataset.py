import json
import shutil
import sys
from collections import Counter

from support.programs import ALLSTEP, SOURCE, run

WATCHED = """
import os
import task

def decode(sample, decode=task.decode):
    with open(f"decoded-{os.environ['RANK']}", "a") as file:
        print(sample[0], file=file)
    return decode(sample)

task.decode = decode

class Watched(task.Shapes):
    def collate(self, samples):
        return super().collate(samples), [sample[0] for sample in samples]

    def compute(self, batch):
        with open(f"computed-{os.environ['RANK']}", "a") as file:
            print(*batch[1], sep="\\n", file=file)
        return super().compute(batch[0])
"""
SIZES = {"train": [37, 6], "test": [9]}


def take_keys(folder, name):
    """The training samples that each rank has noted since the last call."""
    files = sorted(folder.glob(f"{name}-*"))
    keys = [[key for key in file.read_text().split() if "train" in key] for file in files]
    for file in files:
        file.unlink()
    return keys


def test_three_ranks_share_two_uneven_shards_and_one_resumes_in_mid_epoch(tmp_path):
    shutil.copytree(SOURCE / "examples/webdataset", tmp_path, dirs_exist_ok=True)
    (tmp_path / "watched.py").write_text(WATCHED)
    make = "import make_shards as it, pathlib\n" + "".join(
        f"it.write_shards(pathlib.Path('shards'), {split!r}, {sizes})\n"
        for split, sizes in SIZES.items()
    )
    run(sys.executable, "-c", make, cwd=tmp_path)
    settings = ["task.program=watched.py", "task.shuffle_buffer=8", "train.batch_size=7"]

    def train(ranks, *more):
        words = (f"--set={setting}" for setting in (*settings, *more))
        return run(ALLSTEP, "train", "job.toml", "-n", ranks, *words, cwd=tmp_path).stdout

    train(3, "train.max_steps=4", "data.threads=0")
    shares = take_keys(tmp_path, "computed")
    assert take_keys(tmp_path, "decoded") == shares and [*map(len, shares)] == [12, 8, 8]

    assert "from step 4 to step 14" in train(1, "train.epochs=2")
    (rest,) = take_keys(tmp_path, "computed")
    first, second = [*sum(shares, []), *rest[:15]], rest[15:]
    everything = [f"train-{n}-{i}" for n, size in enumerate(SIZES["train"]) for i in range(size)]
    assert Counter(first) == Counter(second) == Counter(everything)
    assert everything != second and second[28:] != first[28:]
    last = json.loads((tmp_path / "runs/job/metrics.jsonl").read_text().splitlines()[-1])
    assert last["samples"] == 9 and 0 <= last["f1"] <= 1 and 0 <= last["auc"] <= 1
