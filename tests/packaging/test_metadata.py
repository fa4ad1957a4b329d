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
INACTIVE = {"VIRTUAL_ENV": "", "CONDA_PREFIX": ""}
HOOKS = (
    "import sys, scikit_build_core.build as build\n"
    "print(*build.get_requires_for_build_wheel())\n"
    "build.prepare_metadata_for_build_wheel(sys.argv[1])"
)


# A build backend that takes no packages and compiles nothing, but chooses its torch as ours does.
BACKEND = f"""
import pathlib, runpy
def prepare_metadata_for_build_wheel(folder, config_settings=None):
    hooks = runpy.run_path({str(SOURCE / "cmake" / "wheel_torch.py")!r})["Dependencies"]()
    assert hooks.get_requires_for_dynamic_metadata(None) == []
    (pin,) = hooks.dynamic_metadata({{"others": []}}, None)["dependencies"]
    (info := pathlib.Path(folder, "app-1.dist-info")).mkdir()
    (info / "METADATA").write_text(
        f"Metadata-Version: 2.1\\nName: app\\nVersion: 1\\nRequires-Dist: {{pin}}\\n"
    )
    return info.name
"""
UV = Path(sys.executable).with_name("uv")


def make_environment(folder, installed):
    """A virtual environment with this version of torch, or none. Returns its packages' folder."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    (packages,) = folder.glob("lib/*/site-packages")
    if installed:
        (packages / "torch").mkdir()
        (packages / "torch" / "__init__.py").touch()
        (info := packages / f"torch-{installed}.dist-info").mkdir()
        (info / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: torch\nVersion: {installed}\n"
        )
    return packages


def prepare(folder, installed, expect=0):
    """As pip does, for an environment with this version of torch. The build's has the real one."""
    packages = make_environment(folder / "env", installed)
    python, env = folder / "env" / "bin" / "python", {"PYTHONPATH": str(TORCH.parent), **INACTIVE}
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


@pytest.mark.parametrize("way", ["folder", "active", "flag", "variable"])
def test_uv_keeps_the_torch_of_the_environment_that_it_installs_into(tmp_path, way):
    make_environment(tmp_path / ".venv", "2.12.0+cpu")
    make_environment(other := tmp_path / "other", "2.13.1")
    (app := tmp_path / "app").mkdir()
    (app / "backend.py").write_text(BACKEND)
    (app / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    )
    chosen = {"active": {"VIRTUAL_ENV": str(other)}, "variable": {"UV_PYTHON": str(other)}}
    env = INACTIVE | {"UV_CACHE_DIR": str(tmp_path / "cache")} | chosen.get(way, {})
    flags = ["--dry-run", "--offline", "--no-index", *(["-p", "other"] if way == "flag" else [])]
    # With no index, a pin of any other torch than the installed one could not be resolved.
    plan = run(UV, "pip", "install", *flags, app, env=env, cwd=tmp_path).stderr
    assert "+ app" in plan and "torch" not in plan.replace(str(tmp_path), "")


def test_a_build_in_a_virtual_environment_finds_that_of_pip_or_the_active_one(tmp_path):
    target = make_environment(tmp_path / "env", "2.12.0")
    active = make_environment(tmp_path / "active", "2.13.1")
    make_environment(tmp_path / "build", None)
    build = [str(tmp_path / "build/bin/python"), str(SOURCE / "cmake" / "wheel_torch.py")]
    # Stands in for pip's --use-feature=venv-isolation. CMake puts further processes in between.
    (tmp_path / "pip").write_text(f"import subprocess; subprocess.run({['timeout', '60', *build]})")
    env = INACTIVE | {"PYTHONPATH": "", "CONDA_PREFIX": str(tmp_path / "active")}
    for command, packages in (["env/bin/python", "pip"], target), (build, active):
        assert Path(run(*command, env=env, cwd=tmp_path).stdout.strip()) == packages / "torch"


def test_an_old_torch_is_refused_before_anything_is_compiled(tmp_path):
    assert "torch 2.9.1 is installed" in prepare(tmp_path, "2.9.1", expect=1).stderr


@pytest.mark.parametrize("other", [f"{NUMBER}+other", f"{NUMBER}.dev20260901", f"{NUMBER}rc1"])
def test_another_build_of_the_same_number_is_refused(other):
    check = runpy.run_path(BUILD / "python/_allstep_installation/__init__.py")["check_torch"]
    check(VERSION)
    with pytest.raises(ImportError) as caught:
        check(other)
    assert f"built for torch {VERSION}, but torch {other} is installed" in str(caught.value)
