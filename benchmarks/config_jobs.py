"""A job from a config, beside the same job as a DDP script under torchrun.

Each job starts, trains for a second and then loses a worker, while this program reads its log.
"""

import os
import signal
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from jobs import HERE, TORCHRUN, Job, running
from results import faster, part_parser, record

DATA = Path("/usr/share/datasets/fashion-mnist")
TURNS_BY_WIDTH = {256: 2, 1280: 1}  # The second has ten times the parameters.
JOB = f"""
data = {{format = "idx", path = "{DATA}"}}
train = {{epochs = 1000, batch_size = 128}}
optimizer.lr = 2e-3
checkpoint.every_steps = 500
output = {{log_every = 1}}
"""


def command_for(contender: str, width: int, build: Path, out: Path) -> tuple[object, ...]:
    if contender == "DDP":
        script = HERE / "config_ddp.py", DATA, out, width
        return *TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", *script
    model = f'name = "mlp", hidden = [{width}, {width}]'
    if contender == "Python model":
        model = f'python = "models:image_mlp", arguments = {{width = {width}}}'
    config = out.with_suffix(".toml")
    config.write_text(f"model = {{{model}}}{JOB}")
    flags = ["--min-ranks=1"] * (contender == "`--min-ranks 1`") + [f"--set=output.dir={out}"]
    return build / "bin" / "allstep", "train", config, "-n2", "--max-restarts=1", *flags


def milliseconds_to_recover(job: Job) -> float:
    victim, killed = job.workers()[-1], time.monotonic()
    os.kill(victim, signal.SIGKILL)
    # The other worker may yet finish the step that the two had all but done.
    job.wait_until(lambda: not Path(f"/proc/{victim}/fd/0").exists())
    return (job.next_step()[1] - killed) * 1e3


def main() -> None:
    options = part_parser(__doc__).parse_args()
    contenders = "DDP", "Python model", "`--min-ranks 1`", "allstep"
    for width, turns in ({256: 1} if options.quick else TURNS_BY_WIDTH).items():
        rows: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for contender in contenders * turns:
            with tempfile.TemporaryDirectory() as folder:
                out, start = Path(folder) / "job", time.monotonic()
                with running(*command_for(contender, width, options.build, out), out=out) as job:
                    rows["Start"][contender].append((job.next_step()[1] - start) * 1e3)
                    job.wait_until(lambda: job.step() >= 20)
                    rows["A step"][contender].append(job.milliseconds_a_step(1))
                    rows["Recovery"][contender].append(milliseconds_to_recover(job))
        for name, figures in rows.items():
            targets = faster("DDP"), faster("DDP", ours="Python model")
            record("config-jobs", f"{name}, MLP {width}", figures, *targets)


if __name__ == "__main__":
    main()
