"""Imports output.callback and calls it with each line that callback_feed.py sends.

Each request gets one answer: None, or the traceback of its failure.
"""

import faulthandler
import importlib
import importlib.util
import inspect
import operator
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any


def find_callback(request: dict[str, Any]) -> Any:
    place = request["place"]
    if not place.endswith(".py"):
        sys.path.append(request["search"])
        return operator.attrgetter(request["name"])(importlib.import_module(place))
    # Last on the path and under another name, since the file may well be called mlflow.py.
    sys.path.append(str(Path(place).parent))
    spec = importlib.util.spec_from_file_location("_allstep_callback", place)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return operator.attrgetter(request["name"])(module)


class Host:
    def __init__(self, feed: Connection) -> None:
        self._feed = feed
        self._request = feed.recv()

    def run(self) -> None:
        if not self._answer(self._start):
            return
        while True:
            self._answer(self._callback, self._feed.recv())

    def _start(self) -> None:
        request = self._request
        self._callback = find_callback(request)
        if not callable(self._callback):
            raise TypeError(f"{request['name']} is neither a function nor a class")
        if inspect.isclass(self._callback) and "id" in request:
            folder, config = Path(request["folder"]), request["config"]
            job = SimpleNamespace(id=request["id"], folder=folder, config=config)
            make: Callable[[object], Any] = self._callback
            self._callback = make(job)

    def _answer(self, function: Callable[..., object], *arguments: object) -> bool:
        problem = None
        # This shows where a call hangs and ends the process, even if the call holds the GIL.
        faulthandler.dump_traceback_later(self._request["timeout"], exit=True)
        try:
            function(*arguments)
        except (Exception, SystemExit) as error:
            report = traceback.TracebackException.from_exception(error)
            report.stack[:] = [
                frame
                for frame in report.stack
                if frame.filename != __file__ and not frame.filename.startswith("<frozen ")
            ]
            problem = "".join(report.format()).rstrip()
        faulthandler.cancel_dump_traceback_later()
        self._feed.send(problem)
        return problem is None


if __name__ == "__main__":
    sys.path[:] = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    with suppress(EOFError, ConnectionError):
        Host(Connection(int(sys.argv[1]))).run()
