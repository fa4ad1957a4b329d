"""Chooses the torch that a wheel is built for, and pins it in the wheel's metadata.

scikit-build-core calls the class. As a program, for CMake, it prints that torch's folder.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

SUPPORTED = "torch>=2.11"
_FIND = "import importlib.util as u; s = u.find_spec('torch'); print(s and s.origin or '')"


class _Process(NamedTuple):
    words: list[str]
    variables: dict[str, str]
    folder: Path
    program: Path


def _ancestors() -> Iterator[_Process]:
    """From this process's parent upwards, as far as they belong to this user."""
    number = os.getppid()
    while number > 0:
        entry = Path("/proc", str(number))
        try:
            words, variables = (
                os.fsdecode((entry / name).read_bytes()).split("\0")
                for name in ("cmdline", "environ")
            )
            folder, program = (entry / "cwd").readlink(), (entry / "exe").readlink()
            number = int((entry / "stat").read_bytes().rpartition(b")")[2].split()[1])
        except OSError:
            return
        pairs = (variable.partition("=") for variable in variables)
        yield _Process(words, {name: value for name, _, value in pairs if name}, folder, program)


def _python_of_pip(pip: _Process) -> str | None:
    name = pip.words[0]
    if "/" in name:
        return str(pip.folder / name)
    return shutil.which(name, path=pip.variables.get("PATH"))


def _python_of_uv(uv: _Process) -> str:
    """Asks uv itself, with the flags, variables and folder by which it chose the environment."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-p", "--python", default=uv.variables.get("UV_PYTHON"))
    parser.add_argument("--project")
    parser.add_argument("--system", action="store_true")
    given, others = parser.parse_known_args(uv.words[1:])
    command = [str(uv.program), "python", "find"]
    command += ["--system"] if given.system else []
    command += ["--no-project"] if "pip" in others else []
    command += ["--project", given.project] if given.project else []
    command += [given.python] if given.python else []
    found = subprocess.check_output(command, cwd=uv.folder, env=uv.variables, text=True)
    return str(uv.folder / found.strip())


def _target_pythons() -> list[str]:
    """The Python that the wheel is installed for, or the candidates under an unknown installer.

    An isolated build has a virtual environment of its own, which knows nothing of that one. Only
    the installer's process does.
    """
    for process in _ancestors():
        if process.program.name == "uv":
            return [_python_of_uv(process)]
        is_pip = process.program.name.startswith("python") and any(
            re.fullmatch(r"pip[\d.]*|-mpip|__pip-runner__\.py", Path(word).name)
            for word in process.words[1:4]
        )
        if is_pip and (python := _python_of_pip(process)):
            return [python]
    active = filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX")))
    return [sys.executable, *filter(os.path.exists, (f"{it}/bin/python" for it in active))]


def find_torch() -> Path | None:
    """That of the environment which the wheel is installed into, or else that of the build's."""
    # pip may hide the former from the build by environment variables, which -E ignores.
    for python in [*([python, "-E"] for python in _target_pythons()), [sys.executable]]:
        if origin := subprocess.check_output([*python, "-c", _FIND], text=True).strip():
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
