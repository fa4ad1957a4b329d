"""Streams WebDataset shards: tar files in which NAME.png or NAME.jpg lies beside NAME.cls.

Every rank reads the same stream of encoded samples, and the trainer gives each rank its share of
each batch. Only then, in collate(), is a sample decoded. So shards may be of any size and number,
an epoch has every sample once, and a job resumes in mid-epoch on any number of ranks.
"""

import glob
import io
import random
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import allstep
import numpy as np
import torch
import torch.nn.functional as F
import webdataset as wds
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import IterableDataset

SIDE = 32

Sample = tuple[str, bytes, int]  # The key, the encoded image and the class.


def read_shard(shard: str) -> Iterator[Sample]:
    # wds.WebDataset would split the shards between ranks and loader processes.
    for files in wds.tariterators.tarfile_samples([{"url": shard}]):
        image = files.get("png") or files.get("jpg") or files.get("jpeg")
        if image is None or "cls" not in files:
            raise allstep.InputError(f"{shard}: {files['__key__']} lacks its image or its class")
        yield files["__key__"], image, int(files["cls"])


def count_samples(shard: str) -> int:
    """Of a plain tar file this reads only the headers."""
    try:
        with tarfile.open(shard) as archive:
            names = [Path(name).name for name in archive.getnames()]
    except (tarfile.TarError, EOFError) as error:
        raise allstep.InputError(f"{shard} is damaged: {error}") from None
    return sum(name.partition(".")[2].lower() == "cls" for name in names)


class Shards(IterableDataset[Sample]):
    """Shuffles with `random`, which the trainer seeds for each epoch, and alike on all ranks."""

    def __init__(self, pattern: Path, shuffle_buffer: int) -> None:
        self.shards = sorted(glob.glob(str(pattern)))
        if not self.shards:
            raise allstep.InputError(f"no shard matches {pattern}; make_shards.py writes some")
        self.shuffle_buffer = shuffle_buffer
        self.length = sum(map(count_samples, self.shards))

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Sample]:
        order = random.sample(self.shards, len(self.shards)) if self.shuffle_buffer else self.shards
        buffer: list[Sample] = []
        for shard in order:
            for sample in read_shard(shard):
                buffer.append(sample)
                if len(buffer) > self.shuffle_buffer:
                    yield buffer.pop(random.randrange(len(buffer)))
        random.shuffle(buffer)
        yield from buffer


def decode(sample: Sample) -> tuple[Tensor, int]:
    key, encoded, label = sample
    try:
        image = Image.open(io.BytesIO(encoded)).convert("RGB").resize((SIDE, SIDE))
    except OSError as error:
        raise allstep.InputError(f"the image of {key} cannot be read: {error}") from None
    return torch.tensor(np.array(image)).permute(2, 0, 1), label


class Shapes(allstep.Task):
    def __init__(self, context: allstep.TaskContext) -> None:
        super().__init__(context)
        settings = context.settings
        self.patterns = {"train": settings.path("train"), "test": settings.path("test", None)}
        if context.input is not None:
            self.patterns["test"] = context.input
        self.shuffle_buffer = settings.get("shuffle_buffer", 1000)
        self.classes = settings.get("classes")

    def build_model(self) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(3, 16, 5, stride=2),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2),
            nn.ReLU(),
            nn.AdaptiveMaxPool2d(1),
            nn.Flatten(),
            nn.Linear(32, self.classes),
        )

    def dataset(self, split: str) -> Shards | None:
        if self.patterns.get(split) is None:
            return None
        shuffle_buffer = self.shuffle_buffer if split == "train" else 0
        return Shards(self.patterns[split], shuffle_buffer)

    def collate(self, samples: list[Sample]) -> list[Tensor]:
        return super().collate([decode(sample) for sample in samples])

    def compute(self, batch: list[Tensor]) -> allstep.Outcome:
        images, labels = batch
        logits = self.model(images.to(self.context.dtype) / 255)
        return allstep.Outcome(F.cross_entropy(logits, labels), outputs=logits, targets=labels)

    def fingerprint(self) -> str:
        """A job is not resumed on other shards."""
        shards = map(Path, sorted(glob.glob(str(self.patterns["train"]))))
        sizes = [(shard.name, shard.stat().st_size) for shard in shards]
        return f"{len(sizes)} shards (checksum {zlib.crc32(repr(sizes).encode()):x})"
