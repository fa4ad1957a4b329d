"""What the machine has, what it must be brought, and the build."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
CARRIED = ROOT / ".gpu-deps"
DEBIAN_PACKAGES = [
    "dataset-fashion-mnist",
    "libcxxopts-dev",
    "libdeflate-dev",
    "libdeflate0",
    "libgtest-dev",
    "libhwy-dev",
    "libhwy1",
    "libtomlplusplus-dev",
    "libutfcpp-dev",
    "libzip-dev",
    "libzip4",  # Loads OpenSSL 3 and libbz2, which stay the machine's own, as Python uses them.
    "libzstd-dev",
    "libzstd1",
    "nettle-dev",
    "nlohmann-json3-dev",
    "zlib1g",
    "zlib1g-dev",
]
CORES = len(os.sched_getaffinity(0))


class Unfit(Exception):
    """The check cannot start on this machine."""


class Machine(NamedTuple):
    torch: str
    gpu_names: list[str]

    @property
    def gpus(self) -> int:
        return len(self.gpu_names)

    def describe(self, rehearsal: bool) -> str:
        names = " and ".join(sorted(set(self.gpu_names)))
        device = f"{self.gpus} × {names}" if self.gpus else "no GPU"
        device = "the stand-in device, which is no GPU" if rehearsal else device
        return f"Commit {_commit()} on {device}, with {CORES} cores and torch {self.torch}."


def _commit() -> str:
    """A copy of the tree may have come without git."""
    ask = ["sh", "-c", "git describe --always --dirty"]
    return subprocess.run(ask, cwd=ROOT, capture_output=True, text=True).stdout.strip() or "unknown"


def missing_packages(requirements: Sequence[str]) -> list[str]:
    """Each is a name, or pip's NAME~=VERSION."""
    return [requirement for requirement in requirements if not _is_met(requirement)]


def _is_met(requirement: str) -> bool:
    name, operator, version = requirement.partition("~=")
    if importlib.util.find_spec(name) is None:
        return False
    if not operator:
        return True
    least, found = (
        [int(number) for number in re.findall(r"\d+", text)]
        for text in (version, importlib.metadata.version(name))
    )
    return found >= least and found[: len(least) - 1] == least[:-1]


def inspect(needs_gpus: bool) -> Machine:
    required = os.environ.get("ALLSTEP_REQUIRE_GPUS") or "1"
    if not required.isdecimal() or int(required) < 1:
        raise Unfit(f"ALLSTEP_REQUIRE_GPUS={required} is not a number from 1")
    for tool in ("cmake", "ctest", os.environ.get("CXX", "c++")):
        if shutil.which(tool) is None:
            raise Unfit(f"{tool} is not installed")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise Unfit(f"{sys.executable} lacks its headers, which python3-dev has")
    if missing := missing_packages(["torch", "numpy", "pytest", "safetensors"]):
        raise Unfit(f"{sys.executable} lacks {', '.join(missing)}; set PYTHON to one that has them")
    import torch

    if torch.__version__ < "2.11" or not torch.version.cuda:
        raise Unfit(f"torch {torch.__version__} is not a CUDA build of 2.11 or later; set PYTHON")
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    if needs_gpus and len(names) < int(required):
        raise Unfit(
            f"needs {required} GPU(s), but torch sees {len(names)}; --rehearse and --build-only "
            "need none"
        )
    return Machine(torch.__version__, names)


def build(folder: Path, targets: Sequence[str], definitions: Sequence[str]) -> bool:
    """Builds all that it can, so that a fault in one test's source hides no other test."""
    cache = folder / "CMakeCache.txt"
    settings = ["ALLSTEP_BUILD_TESTS=ON", "ALLSTEP_BUILD_PYTHON=ON"]
    if cache.exists():
        # CMake would go on with the torch that it has found.
        earlier = re.search(r"^ALLSTEP_PYTHON:\w+=(.*)", cache.read_text(), re.MULTILINE)
        if earlier and Path(earlier[1]).parent.resolve() != Path(sys.executable).parent.resolve():
            raise Unfit(f"{folder} is built for {earlier[1]}; set ALLSTEP_BUILD_DIR to another")
    else:
        settings += ["ALLSTEP_WITH_MPI=OFF", f"ALLSTEP_PYTHON={sys.executable}"]
        settings.append(f"CMAKE_GENERATOR={'Ninja' if shutil.which('ninja') else 'Unix Makefiles'}")
    if CARRIED.is_dir():
        settings.append(f"CMAKE_PREFIX_PATH={CARRIED}")
    flags = [f"-D{setting}" for setting in (*settings, *definitions)]
    if subprocess.call(["cmake", "-S", ROOT, "-B", folder, *flags]) != 0:
        raise Unfit("if a library is missing, bring .gpu-deps/ from a machine that has it (--pack)")
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(CORES)
    keep_going = "-k0" if (folder / "build.ninja").exists() else "-k"
    command = ["cmake", "--build", str(folder), "--parallel", jobs, "--target", *targets]
    return subprocess.call([*command, "--", keep_going]) == 0


def pack() -> None:
    if shutil.which("dpkg-query") is None:
        raise Unfit("--pack needs Debian or Ubuntu")
    ask = ["dpkg-query", "--listfiles", *DEBIAN_PACKAGES]
    listing = subprocess.run(ask, stdout=subprocess.PIPE, text=True)
    if listing.returncode != 0:
        raise Unfit("run scripts/setup.sh --dev first")
    shutil.rmtree(CARRIED, ignore_errors=True)
    wanted = r"^((?:/usr)?/((?:include|lib|share/cmake|share/datasets)/.*))"
    size = 0
    for file, place in re.findall(wanted, listing.stdout, re.MULTILINE):
        # Links become files, since not every way of copying keeps them.
        if os.path.isfile(file):
            (CARRIED / place).parent.mkdir(parents=True, exist_ok=True)
            size += os.path.getsize(shutil.copyfile(file, CARRIED / place))
    print(f"Packed {size >> 20} MiB into {CARRIED}. Git ignores it, so copy it with the tree.")
