"""Starts the programs that come with the package.

This is no part of `allstep`, because importing that imports torch, which takes seconds.
"""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

PACKAGE = Path(__file__).resolve().parent.parent / "allstep"
# The commands whose workers are the package's own programs, which link torch.
TORCH_COMMANDS = {"train", "eval", "predict", "check", "init", "bench", "doctor"}


def check_torch(installed: str) -> None:
    """Raises ImportError unless the package was built for this version and variant of torch."""
    built = (PACKAGE / "torch-version.txt").read_text().strip()
    if str(installed) != built:
        raise ImportError(
            f"allstep was built for torch {built}, but torch {installed} is installed. Either "
            "install that one, or build allstep again for your torch with "
            "`pip install --no-cache-dir --force-reinstall --no-deps SOURCE`."
        )


def _expose_torch() -> None:
    import runpy
    from importlib import util

    spec = util.find_spec("torch")
    if spec is None or spec.origin is None:
        sys.exit("allstep: this command needs torch, which is not installed")
    try:
        # The package's metadata may lack the variant.
        check_torch(runpy.run_path(str(Path(spec.origin).with_name("version.py")))["__version__"])
    except ImportError as error:
        sys.exit(f"allstep: {error}")
    # The programs find a torch that is installed beside the package by themselves.
    if not (PACKAGE.parent / "torch").is_dir():
        paths = [str(Path(spec.origin).parent / "lib"), os.environ.get("LD_LIBRARY_PATH", "")]
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, paths))


def _become(name: str) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)  # Python ignores them, and exec would pass that on.
    os.environ["ALLSTEP_PYTHON"] = os.environ.get("ALLSTEP_PYTHON") or sys.executable
    program = PACKAGE / "bin" / name
    os.execv(program, [str(program), *sys.argv[1:]])


def main() -> NoReturn:
    """The `allstep` command."""
    if TORCH_COMMANDS.intersection(sys.argv[1:2]):
        _expose_torch()
    _become("allstep")


def train() -> NoReturn:
    """The `allstep-train` command, for other launchers."""
    _expose_torch()
    _become("allstep-train")
