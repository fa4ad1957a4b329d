"""Image folders: the pixels that the model gets, and jobs on folders as people have them."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps
from safetensors.numpy import load_file, save_file
from trainer.jobs import Job, largest_difference, read_csv

CLASSES = ["007", "=SUM(1)", 'chat, "noir" é']


def picture(width, height, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), "u1")
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def inputs_of_model(folder, shape, keys):
    """Predicts with a model whose outputs are its inputs."""
    size = int(np.prod(shape))
    job = Job(folder, {"data.format": "images", "model.hidden": [], **keys})
    job.out.mkdir()
    identity = {"layers.0.weight": np.eye(size, dtype="f4"), "layers.0.bias": np.zeros(size, "f4")}
    save_file(identity, job.out / "model.safetensors")
    (job.out / "model.json").write_text(
        json.dumps({"input": shape, "outputs": size, "classes": []})
    )
    job.run("predict", "--input", folder / "pictures", "--output", folder / "inputs.safetensors")
    return load_file(folder / "inputs.safetensors")["logits"].reshape(-1, *shape)


@pytest.mark.parametrize(("mode", "channels"), [("RGB", 3), ("L", 1)])
def test_pixels_are_those_of_pillow(tmp_path, mode, channels):
    folder = tmp_path / "pictures"
    folder.mkdir()
    for kind in ("L", "RGB", "CMYK"):
        picture(45, 33).convert(kind).save(folder / f"{kind}.JPG", quality=95)
    picture(33, 41).save(folder / "progressive.jpeg", progressive=True)
    for kind in ("1", "L", "LA", "P", "RGBA"):
        picture(23, 30).convert(kind).save(folder / f"{kind}.png")
    picture(7, 5).save(folder / "small and misnamed.jpg", "PNG")
    picture(800, 600).save(folder / "photo.jpg")
    grey = np.asarray(picture(31, 20).convert("L"))
    Image.fromarray(grey.astype("u2") * 256 + 128).save(folder / "16 bits.png")
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        for extension in ("jpg", "png"):
            picture(36, 24).save(folder / f"turned {orientation}.{extension}", exif=exif)

    keys = {"data.resize": 12, "data.crop": [10, 8], "data.channels": channels}
    got = inputs_of_model(tmp_path, [channels, 10, 8], keys)
    for file, pixels in zip(sorted(folder.iterdir()), got, strict=True):
        image = ImageOps.exif_transpose(Image.open(file))
        image = Image.fromarray(grey) if image.mode == "I;16" else image
        width, height = (12 * side // min(image.size) for side in image.size)
        image = (
            image.convert("RGB").convert(mode).resize((width, height), Image.Resampling.BILINEAR)
        )
        left, top = round((width - 8) / 2), round((height - 10) / 2)
        expected = np.atleast_3d(image.crop((left, top, left + 8, top + 10))).transpose(2, 0, 1)
        # Pillow rounds to whole levels after each of its three passes.
        assert np.abs(pixels * 255 - expected).max() <= 1.5, file.name


@pytest.fixture
def job(tmp_path):
    random = np.random.default_rng(0)
    for label, name in enumerate(CLASSES):
        (tmp_path / "data" / name).mkdir(parents=True)
        for index in range(9):
            image = picture(*map(int, random.integers(14, 40, 2)), seed=label)
            image.save(tmp_path / "data" / name / f"{index}.{'PNG' if index % 2 else 'jpg'}")
    (tmp_path / "data/.DS_Store").write_text("stray")
    keys = {"data.format": "images", "model.name": "cnn", "train.dtype": "float64"}
    keys |= {"data.resize": 10, "data.crop": 8, "data.flip": True, "data.validation": 0.2}
    keys |= {"data.mean": 0.5, "data.std": 0.2, "optimizer.lr": 3e-3, "optimizer.eps": 1e-5}
    return Job(tmp_path, {**keys, "train.batch_size": 5, "train.epochs": 8})


def test_from_a_folder_to_predictions(job, tmp_path):
    job.train(ranks=3)
    alone = job.twin("alone", {"data.threads": 0})
    alone.train(ranks=1)
    assert largest_difference(job.weights(), alone.weights()) < 1e-9
    assert job.records()[-1]["samples"] == 5

    # The training data is no longer needed.
    new = shutil.move(tmp_path / "data", tmp_path / "new")
    names = [f"{name}/{file.name}" for name in CLASSES for file in sorted((new / name).iterdir())]
    job.run("predict", "--input", new, "--output", tmp_path / "p.jsonl", ranks=3)
    rows = [json.loads(line) for line in (tmp_path / "p.jsonl").read_text().splitlines()]
    assert [(row["input"], row["class"]) for row in rows] == [(n, n.split("/")[0]) for n in names]

    (new / "007/0.jpg").write_text("")
    job.run("predict", "--input", new, "data.skip_bad_files=true")
    rows = read_csv(job.out / "predictions.csv")
    assert [row["class"] for row in rows[::9]] == ["", "'=SUM(1)", CLASSES[2]]
    assert (len(rows), rows[0]["input"], rows[1]["class"]) == (27, "007/0.jpg", "007")


def test_bad_files_are_named_or_skipped_and_counted(job, tmp_path):
    cut = tmp_path / "data/007/2.jpg"
    cut.write_bytes(cut.read_bytes()[:-40])
    assert "007/2.jpg: it is a damaged JPEG file" in job.refusal("train", ranks=3)
    cut.unlink()

    # Damage in the middle shows only when the file is decoded, on one rank.
    spoilt = tmp_path / "data/007/1.PNG"
    content = spoilt.read_bytes()
    spoilt.write_bytes(content[:100] + bytes(20) + content[120:])
    assert "007/1.PNG" in job.refusal("train", "data.validation=0")
    warnings = job.train("data.validation=0", "data.skip_bad_files=true").stderr
    assert "007/1.PNG" in warnings
    assert [(r["samples"], r["skipped"]) for r in job.records()] == [(25, 1)] * 8


def test_a_job_that_began_without_the_images_that_have_no_extension_goes_on_so(tmp_path):
    for name in ("a/0.png", "b/0.png"):
        (file := tmp_path / "data" / name).parent.mkdir(parents=True)
        picture(4, 4).save(file)
    job = Job(tmp_path, {"data.format": "images", "model.hidden": []})
    job.train(ranks=1)
    shutil.copy(file, file.with_name("download"))
    extended = job.train("train.epochs=2")
    assert "2 training samples" in extended.stdout and "without an extension" in extended.stderr
    assert "3 training samples" in job.train("--restart", ranks=1).stdout
