import os
import weakref
from typing import ClassVar

from allstep import _core


class StopSignal(_core.StopSignal):
    """Makes SIGTERM, SIGINT, SIGHUP and SIGUSR1 ask the job to stop, until its `with` block ends.

    The loop asks `requested()` after each step. It then saves, and exits with code 75 to tell a
    stop from a failure. Make it before a loader starts its workers, so that the signal spares them.

    Args:
        group: The ranks that stop together.
    """

    _listening: ClassVar["weakref.WeakSet[StopSignal]"] = weakref.WeakSet()

    def __init__(self, group: _core.Group) -> None:
        super().__init__(group)
        self._listening.add(self)

    def __exit__(self, *details: object) -> None:
        self._listening.discard(self)
        super().__exit__(*details)


def _leave_process_group() -> None:
    """Launchers signal a rank's whole group, and a DataLoader raises if its workers are killed."""
    if StopSignal._listening:
        os.setpgid(0, 0)
        StopSignal._listening.clear()


os.register_at_fork(after_in_child=_leave_process_group)
