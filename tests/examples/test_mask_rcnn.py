import json
import os
import shutil
import signal

from PIL import Image
from support.programs import ALLSTEP, SOURCE, poll, run, started


def test_it_trains_is_killed_resumes_on_other_ranks_and_predicts(tmp_path):
    shutil.copytree(SOURCE / "examples/mask_rcnn", tmp_path, dirs_exist_ok=True)
    settings = ["task.test_images=4", "train.batch_size=3", "output.log_every=5"]
    job = ["job.toml", *(f"--set={setting}" for setting in settings)]
    out = tmp_path / "runs/job"

    def saved():
        return [int(path.name[5:]) for path in out.glob("checkpoints/step-" + "[0-9]" * 9)]

    with started(ALLSTEP, "train", *job, "-n", 2, cwd=tmp_path) as first:
        poll(lambda: first.poll() is not None or saved(), 180, lambda: "no checkpoint came")
        assert first.poll() is None, first.stderr.read()
        os.killpg(first.pid, signal.SIGKILL)
        first.communicate(timeout=60)
    step = max(saved())
    more = f"--set=train.max_steps={step + 10}"
    printed = run(ALLSTEP, "train", *job, more, "-n", 1, cwd=tmp_path, deadline=240).stdout
    assert f"resuming the job from step {step} " in printed
    *training, last = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    assert [record["step"] for record in training] == [*range(5, step + 11, 5)]
    assert training[-1]["loss_objectness"] < 0.8 * training[0]["loss_objectness"]
    assert last["samples"] == 4 and {"loss_mask", "loss_box_reg", "mask_iou"} < last.keys()

    sizes = {"a.png": (70, 50), "b.jpg": (41, 90)}
    (tmp_path / "own").mkdir()
    for name, size in sizes.items():
        Image.radial_gradient("L").resize(size).save(tmp_path / "own" / name)
    run(ALLSTEP, "predict", *job, "-n", 1, "--input=own", "--output=found.jsonl", cwd=tmp_path)
    rows = [*map(json.loads, (tmp_path / "found.jsonl").read_text().splitlines())]
    assert {row["input"]: (row["size"][1], row["size"][0]) for row in rows} == sizes
    for row in rows:
        assert 0 < len(row["boxes"]) == len(row["classes"]) == len(row["areas"])
        assert all(0 <= box[0] <= box[2] <= row["size"][1] for box in row["boxes"])
