"""The trainer on a folder of JPEG files, beside torchvision's loader, on one core.

Both resize, crop at random, flip and normalise. Only the trainer also trains, a linear model.
"""

import os
import tempfile
import time
from pathlib import Path

import allstep
import numpy as np
import torch
from jobs import running
from PIL import Image
from results import faster, part_parser, record
from torchvision import datasets, transforms  # type: ignore[import-untyped]

SIZES = (500, 375), (1600, 1200)
BATCH = 32
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
JOB = f"""
model = {{name = "mlp", hidden = []}}
train = {{epochs = 1000, batch_size = {BATCH}}}
optimizer = {{name = "sgd", lr = 1e-6}}
output.log_every = 1

[data]
format = "images"
path = "data"
resize = 256
crop = 224
flip = true
mean = {MEAN}
std = {STD}
"""


def photograph(width: int, height: int) -> Image.Image:
    """Noise whose amplitude falls with its frequency, which JPEG packs as it does a real scene."""
    frequency = np.hypot(*np.meshgrid(np.fft.rfftfreq(width), np.fft.fftfreq(height)))
    noise = np.fft.rfft2(np.random.default_rng(0).standard_normal((4, height, width)))
    grey, *tints = np.fft.irfft2(noise / (frequency + 1 / width) ** 1.2, (height, width))
    pixels = np.stack([grey + 0.3 * tint for tint in tints], axis=-1)
    return Image.fromarray((128 + 50 * pixels / pixels.std()).clip(0, 255).astype(np.uint8))


def make_folder(folder: Path, width: int, height: int) -> int:
    """Returns the size of a file in kB."""
    original = folder / "photograph.jpg"
    photograph(width, height).save(original, quality=90)
    for number in range(64 * BATCH):
        link = folder / "data" / f"class {number % 2}" / f"{number}.jpg"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.hardlink_to(original)
    return original.stat().st_size // 1000


def with_torchvision(folder: Path, seconds: float) -> float:
    geometry = transforms.Resize(256), transforms.RandomCrop(224), transforms.RandomHorizontalFlip()
    steps = transforms.Compose([*geometry, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    loader = torch.utils.data.DataLoader(datasets.ImageFolder(folder, steps), BATCH, shuffle=True)
    start, images = time.monotonic(), 0
    for batch, _ in loader:
        images += len(batch)
        if time.monotonic() > start + seconds:
            break
    return (time.monotonic() - start) * 1e3 / images


def with_trainer(build: Path, config: Path, out: Path, seconds: float) -> float:
    command = build / "bin" / "allstep", "train", config, "-n1", f"--set=output.dir={out}"
    with running(*command, out=out) as job:
        job.wait_until(lambda: job.step() >= 3)
        return job.milliseconds_a_step(seconds) / BATCH


def main() -> None:
    options = part_parser(__doc__).parse_args()
    sizes, turns, seconds = (SIZES[:1], 1, 0.1) if options.quick else (SIZES, 3, 0.8)
    allstep.tune_allocator()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    for width, height in sizes:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            kilobytes = make_folder(folder, width, height)
            (config := folder / "job.toml").write_text(JOB)
            theirs, ours = [], []
            for turn in range(turns):
                theirs.append(with_torchvision(folder / "data", seconds))
                ours.append(with_trainer(options.build, config, folder / f"run {turn}", seconds))
        figures = {"torchvision": theirs, "allstep": ours}
        name = f"{width} × {height} pixels, {kilobytes} kB"
        record("images", name, figures, faster("torchvision", 2), unit="ms an image")


if __name__ == "__main__":
    main()
