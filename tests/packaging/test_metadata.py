"""Which torch a wheel is built for, and which one the package then accepts."""

import importlib.metadata
import importlib.util
import runpy
import sys
from pathlib import Path

import pytest
from support.programs import BUILD, SOURCE, run

TORCH = Path(importlib.util.find_spec("torch").origin).parent
VERSION = runpy.run_path(TORCH / "version.py")["__version__"]
NUMBER = VERSION.split("+")[0]
HOOKS = (
    "import sys, scikit_build_core.build as build\n"
    "print(*build.get_requires_for_build_wheel())\n"
    "build.prepare_metadata_for_build_wheel(sys.argv[1])"
)


def prepare(folder, installed, expect=0):
    """As pip does, for an environment with this version of torch. The build's has the real one."""
    run(sys.executable, "-m", "venv", "--without-pip", folder / "env")
    (packages,) = folder.glob("env/lib/*/site-packages")
    if installed:
        (packages / "torch").mkdir()
        (packages / "torch" / "__init__.py").touch()
        (info := packages / f"torch-{installed}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: torch\nVersion: {installed}\n")
    python, env = folder / "env" / "bin" / "python", {"PYTHONPATH": str(TORCH.parent)}
    chosen = run(python, SOURCE / "cmake" / "wheel_torch.py", env=env).stdout.strip()
    assert Path(chosen) == (packages / "torch" if installed else TORCH).resolve()
    return run(python, "-c", HOOKS, folder, env=env, cwd=SOURCE, expect=expect)


@pytest.mark.parametrize("installed", ["2.12.0+cpu", "2.15.0.dev20260901+cu126", None])
def test_the_wheel_pins_the_torch_of_the_environment(tmp_path, installed):
    assert "torch" not in prepare(tmp_path, installed).stdout.splitlines()[0]
    wheel = importlib.metadata.PathDistribution(*tmp_path.glob("allstep-*.dist-info"))
    pin = f"torch=={installed or importlib.metadata.version('torch')}"
    assert [it for it in wheel.requires if "extra" not in it] == [pin, "numpy", "cloudpickle"]
    assert wheel.entry_points.select(group="torch.distributed.backends").names == {"allstep"}


def test_an_old_torch_is_refused_before_anything_is_compiled(tmp_path):
    assert "torch 2.9.1 is installed" in prepare(tmp_path, "2.9.1", expect=1).stderr


@pytest.mark.parametrize("other", [f"{NUMBER}+other", f"{NUMBER}.dev20260901", f"{NUMBER}rc1"])
def test_another_build_of_the_same_number_is_refused(other):
    check = runpy.run_path(BUILD / "python/_allstep_installation/__init__.py")["check_torch"]
    check(VERSION)
    with pytest.raises(ImportError) as caught:
        check(other)
    assert f"built for torch {VERSION}, but torch {other} is installed" in str(caught.value)
