"""What allstep-train becomes for a job that needs Python. It takes the same flags."""

import signal
import sys
from pathlib import Path

USAGE_CODE = 2


def main() -> int:
    # As in allstep-train, Ctrl-C ends the process until the training loop takes the signal over.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    here = Path(__file__).resolve().parent
    sys.path[:] = [folder for folder in sys.path if Path(folder) != here]
    if here.parent not in (Path(folder).resolve() for folder in sys.path):
        sys.path.insert(0, str(here.parent))
    try:
        from allstep._trainer.main import run
    except ImportError as error:
        print(
            f"allstep: this job needs Python, and {sys.executable} cannot import allstep: {error}\n"
            "Activate the environment that it was built for, or set PYTHON_EXEC to its Python.",
            file=sys.stderr,
        )
        return USAGE_CODE
    return run()


if __name__ == "__main__":
    sys.exit(main())
