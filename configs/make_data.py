"""Puts the data and weights that the example configs name into runs/data."""

import argparse
import gzip
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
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


def main() -> None:
    makers: dict[str, Callable[[Path], None]] = {
        maker.__name__: maker for maker in (images, regression, resnet18)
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
