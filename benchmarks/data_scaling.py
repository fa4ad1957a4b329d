"""Runs an epoch of the demo job on Fashion-MNIST, and on ten times as much of it."""

import argparse
import gzip
import struct
import tempfile
import time
from pathlib import Path

import numpy as np
from watched_job import FASHION_MNIST, SOURCE, running, train_command

FILES = {
    "train_x": "train-images-idx3-ubyte.gz",
    "train_y": "train-labels-idx1-ubyte.gz",
    "test_x": "t10k-images-idx3-ubyte.gz",
    "test_y": "t10k-labels-idx1-ubyte.gz",
}


def write_copies(folder: Path, kind: str, copies: int) -> None:
    folder.mkdir()
    for name, file in FILES.items():
        content = gzip.decompress((FASHION_MNIST / file).read_bytes())
        start = 4 + 4 * content[3]
        rows, *sizes = struct.unpack(f">{content[3]}I", content[4:start])
        if kind == "npy":
            values = np.frombuffer(content[start:] * copies, np.uint8)
            np.save(folder / f"{name}.npy", values.reshape(-1, *sizes))
        else:
            header = content[:4] + struct.pack(">I", rows * copies) + content[8:start]
            # gzip members may follow each other.
            body = gzip.compress(content[start:], 1)
            (folder / file).write_bytes(gzip.compress(header) + body * copies)


def measure(build: Path, folder: Path, kind: str, copies: int) -> tuple[float, float, float]:
    """Seconds, and the peaks of all memory and of what is not a mapped file."""
    data, out = folder / f"{kind}-{copies}", folder / f"out-{kind}-{copies}"
    write_copies(data, kind, copies)
    keys = (f"data.format={kind}", f"data.path={data}", "train.epochs=1")
    peak = private = 0.0
    begin = time.monotonic()
    with running(train_command(build, out, *keys), out) as job:
        while job.process.poll() is None:
            peak, private = max(peak, job.megabytes()), max(private, job.megabytes("Pss_Anon"))
            time.sleep(0.1)
    if job.process.returncode != 0 or job.step() != -(-60_000 * copies // 128):
        raise RuntimeError(f"the job failed: {job.process.args!r}")
    return time.monotonic() - begin, peak, private


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=SOURCE / "build")
    build = parser.parse_args().build
    print("format  data   seconds  PSS of both ranks, MB  of which not mapped files")
    for kind in ("idx", "npy"):
        with tempfile.TemporaryDirectory() as folder:
            small, large = (measure(build, Path(folder), kind, copies) for copies in (1, 10))
        ratio = tuple(after / before for before, after in zip(small, large, strict=True))
        for name, row in (("1x", small), ("10x", large), ("ratio", ratio)):
            print(f"{kind:7} {name:6} {row[0]:7.1f} {row[1]:22.1f} {row[2]:26.1f}")


if __name__ == "__main__":
    main()
