"""Puts the data and weights that the example configs name into runs/data."""

import argparse
import gzip
import json
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
FORTUNES = Path("/usr/share/games/fortunes")
CLASSES = "t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle-boot"


def read(part: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    def values(name: str, header: int) -> NDArray[np.uint8]:
        content = gzip.decompress((FASHION_MNIST / f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    return values("images-idx3", 16).reshape(-1, 28, 28), values("labels-idx1", 8)


def images(folder: Path) -> None:
    from PIL import Image

    pictures, labels = read("train")
    for index in range(4000):
        file = folder / CLASSES.split()[labels[index]] / f"{index:04}.png"
        file.parent.mkdir(exist_ok=True)
        Image.fromarray(pictures[index]).save(file)


def regression(folder: Path) -> None:
    for name, part in (("train", "train"), ("test", "t10k")):
        pictures, _ = read(part)
        np.save(folder / f"{name}_x.npy", pictures[:, :14])
        np.save(folder / f"{name}_y.npy", pictures[:, 14] / np.float32(255))


def resnet18(folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors", local_dir=folder)


def digits(folder: Path) -> None:
    from sklearn.datasets import load_digits

    data = load_digits()
    rows = np.column_stack([data.data, data.target])
    header = ",".join([*data.feature_names, "digit"])
    is_test = np.arange(len(rows)) % 4 == 0
    for name, part in (("train", rows[~is_test]), ("test", rows[is_test])):
        np.savetxt(folder / f"{name}.csv", part, "%d", ",", header=header, comments="")


def sayings(name: str) -> list[str]:
    texts = (FORTUNES / name).read_text(encoding="utf-8", errors="replace").split("\n%\n")
    return [" ".join(text.split()) for text in texts if text.strip()]


def write_lines(file: Path, rows: list[dict[str, str]]) -> None:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def topics(folder: Path) -> None:
    names = ("computers", "food", "politics", "startrek")
    rows = [{"text": text, "topic": name} for name in names for text in sayings(name)[:400]]
    write_lines(folder / "sayings.jsonl", rows)


def riddles(folder: Path) -> None:
    found = (re.fullmatch("(Q: .*? A:)( .{1,200})", text) for text in sayings("riddles"))
    rows = [{"prompt": riddle[1], "completion": riddle[2]} for riddle in found if riddle]
    write_lines(folder / "riddles.jsonl", rows)


def main() -> None:
    makers: dict[str, Callable[[Path], None]] = {
        maker.__name__: maker for maker in (images, regression, resnet18, digits, topics, riddles)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=makers)
    parser.add_argument("--into", type=Path, default=Path(__file__).parents[1] / "runs" / "data")
    arguments = parser.parse_args()
    for name in arguments.names:
        folder = arguments.into / name
        folder.mkdir(parents=True, exist_ok=True)
        makers[name](folder)
        print("wrote", folder)


if __name__ == "__main__":
    main()
