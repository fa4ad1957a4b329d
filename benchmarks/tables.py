"""A config job on a table, and on ten times its rows: the time, and the memory beside mapped files.

A job converts the table, trains for one epoch and evaluates. It runs in a process that is forked
after the imports, since the seconds that those take would hide how the rest grows.
"""

import importlib
import multiprocessing
import os
import re
import sys
import tempfile
import time
from pathlib import Path

from allstep._trainer.main import run
from results import part_parser, record, within

FORMATS = ("csv", "jsonl", "parquet")
FEW, MANY = "n rows", "10 n rows"
CONFIG = """
model = {{name = "mlp", hidden = [32]}}
data = {{format = "table", path = "{table}", label = "label", validation = 0.1}}
train = {{batch_size = 1024, device = "cpu"}}
output = {{dir = "{table}.out", tensorboard = false}}
"""


def write_tables(folder: Path, sizes: list[int], formats: list[str]) -> None:
    import duckdb

    for size in sizes:
        for suffix in formats:
            duckdb.execute(
                "COPY (SELECT hash(i) % 9973 / 100 AS a, hash(i, 1) % 997 / 10 AS b, "
                "nullif(hash(i, 2) % 50, 0) AS c, 'city ' || hash(i, 3) % 20 AS city, "
                "if(a + b > 100, 'high', 'low') AS label FROM range(?) AS numbers(i)) TO ?",
                [size, str(folder / f"{size}.{suffix}")],
            )


def train(config: Path) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.argv = ["allstep-train", str(config), "--restart"]
    os._exit(run())


def measure(table: Path) -> tuple[float, float]:
    """The job's seconds, and the most MiB of anonymous memory that it held."""
    config = table.with_name("job.toml")
    config.write_text(CONFIG.format(table=table.name))
    job = multiprocessing.get_context("fork").Process(target=train, args=(config,))
    start, peak = time.monotonic(), 0
    job.start()
    while job.is_alive():
        if found := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{job.pid}/status").read_text()):
            peak = max(peak, int(found[1]))
        job.join(0.005)
    if job.exitcode != 0:
        raise RuntimeError(f"the job on {table.name} ended with {job.exitcode}")
    return time.monotonic() - start, peak / 1024


def main() -> None:
    options = part_parser(__doc__).parse_args()
    formats = [it for it in FORMATS if it in (options.rows or FORMATS)]
    sizes = [1000, 10_000] if options.quick else [200_000, 2_000_000]
    for module in ("allstep._trainer.tables.arrays", "pandas"):  # pyarrow imports pandas late.
        importlib.import_module(module)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # Another process writes the tables, so that the jobs inherit none of that memory.
        writer = multiprocessing.get_context("fork").Process(
            target=write_tables, args=(folder, sizes, formats)
        )
        writer.start()
        writer.join()
        for suffix in formats:
            few, many = (measure(folder / f"{size}.{suffix}") for size in sizes)
            row = f"{suffix}, n = {sizes[0]:,}"
            record("tables", row, {FEW: [few[0]], MANY: [many[0]]}, within(11, FEW, MANY), unit="s")
            memory = {FEW: [few[1]], MANY: [many[1]]}
            record("tables-memory", row, memory, within(1.1, FEW, MANY), unit="MiB")


if __name__ == "__main__":
    main()
