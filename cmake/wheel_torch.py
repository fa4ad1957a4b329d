"""Chooses the torch that a wheel is built for, and pins it in the wheel's metadata.

scikit-build-core calls the class. As a program, for CMake, it prints that torch's folder.
"""

import subprocess
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

SUPPORTED = "torch>=2.11"
_FIND = "import importlib.util as u; s = u.find_spec('torch'); print(s and s.origin or '')"


def find_torch() -> Path | None:
    """That of the environment which pip installs into, or else that of the build's."""
    # pip hides the former from an isolated build by environment variables, which -E ignores.
    for flags in (["-E"], []):
        command = [sys.executable, *flags, "-c", _FIND]
        if origin := subprocess.check_output(command, text=True).strip():
            return Path(origin).parent
    return None


class Dependencies:
    _is_source = False

    def build_state(self, state: str) -> None:
        self._is_source = state == "sdist"

    def get_requires_for_dynamic_metadata(self, settings: object) -> list[str]:
        return [] if find_torch() else [SUPPORTED]

    def dynamic_wheel(self, settings: object) -> dict[str, bool]:
        return {"dependencies": True}

    def dynamic_metadata(
        self, settings: Mapping[str, list[str]], project: object
    ) -> dict[str, list[str]]:
        return {"dependencies": [SUPPORTED if self._is_source else _pin(), *settings["others"]]}


def _pin() -> str:
    folder = find_torch()
    found = [*metadata.distributions(name="torch", path=[str(folder.parent)])] if folder else []
    if not found:
        raise SystemExit("allstep is built for the installed torch, and there is none: install it")
    release = tuple(int(number) for number in found[0].version.split(".")[:2])
    if release < tuple(int(number) for number in SUPPORTED.removeprefix("torch>=").split(".")):
        raise SystemExit(f"allstep needs {SUPPORTED}, but torch {found[0].version} is installed")
    return f"torch=={found[0].version}"


if __name__ == "__main__":
    print((find_torch() or Path()).resolve())
