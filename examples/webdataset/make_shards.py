"""Writes shards of uneven sizes, with pictures of discs, squares and crosses, into shards/."""

import random
from pathlib import Path

import webdataset as wds
from PIL import Image, ImageDraw


def draw(label: int) -> Image.Image:
    image = Image.new("RGB", (32, 32))
    left, top, side = random.randint(1, 12), random.randint(1, 12), random.randint(10, 18)
    right, bottom = left + side, top + side
    colour = tuple(random.randint(128, 255) for _ in range(3))
    pen = ImageDraw.Draw(image)
    if label == 2:
        pen.line([left, top, right, bottom], colour, 2)
        pen.line([left, bottom, right, top], colour, 2)
    else:
        (pen.rectangle if label == 1 else pen.ellipse)([left, top, right, bottom], colour)
    return image


def write_shards(folder: Path, split: str, sizes: list[int]) -> None:
    folder.mkdir(exist_ok=True)
    for number, size in enumerate(sizes):
        with wds.TarWriter(str(folder / f"{split}-{number:03}.tar")) as shard:
            for index in range(size):
                label = random.randrange(3)
                key = f"{split}-{number}-{index}"
                shard.write({"__key__": key, "png": draw(label), "cls": label})


if __name__ == "__main__":
    random.seed(0)
    write_shards(Path(__file__).parent / "shards", "train", [700, 450, 61])
    write_shards(Path(__file__).parent / "shards", "test", [200])
