#!/usr/bin/env bash
# Builds allstep against the torch that is already installed, runs the suites on a GPU, and times
# steps beside plain PyTorch and DDP. It installs nothing, and uses neither the network nor MPI.
set -euo pipefail

usage() {
  cat <<'END'
usage: scripts/gpu-check.sh [--build-only] [-DCMAKE_OPTION=VALUE]...
       scripts/gpu-check.sh --pack

  --pack        Copy the libraries that the build needs from this machine's Debian packages to
                .gpu-deps/. Take that folder along to a GPU machine that lacks them.
  --build-only  Stop after the build, which needs no GPU.

  PYTHON                The Python whose torch is used (default: .venv's, else python3).
  ALLSTEP_BUILD_DIR     Where to build (default: build-gpu/).
  ALLSTEP_REQUIRE_GPUS  How many GPUs there must be (default: those that torch sees, at least 1).
  CMAKE_BUILD_PARALLEL_LEVEL  Compilers at a time (default: one for each core).
END
}

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
carried=$root/.gpu-deps
build=$(realpath -m "${ALLSTEP_BUILD_DIR:-$root/build-gpu}")
packages=(libcxxopts-dev libgtest-dev libhwy-dev libhwy1 libtomlplusplus-dev libtomlplusplus3
  nettle-dev nlohmann-json3-dev zlib1g zlib1g-dev)
targets=(allstep allstep_cuda allstep-bench allstep-train conformance_gpu job step)

say() { printf '\n== [%d s] %s\n' "$SECONDS" "$*"; }
die() {
  echo "gpu-check: $*" >&2
  exit 2
}

pack() {
  command -v dpkg-query >/dev/null || die "--pack needs Debian or Ubuntu"
  local files file
  files=$(dpkg-query --listfiles "${packages[@]}") || die "run scripts/setup.sh first"
  rm -rf "$carried"
  # Links become files, since some point to absolute paths and not every way of copying keeps them.
  while read -r file; do
    [[ -d $file ]] || install -D --mode=644 "$file" "$carried/${file#/usr/}"
  done < <(grep -E '^(/usr)?/(include|lib|share/cmake)/' <<<"$files")
  echo "Packed $(du -sh "$carried" | cut -f1) into $carried. Git ignores it, so copy it with the tree."
}

# Sets python, and gpus to the number that its torch sees.
inspect_machine() {
  python=${PYTHON:-$root/.venv/bin/python3}
  [[ -n ${PYTHON:-} || -x $python ]] || python=python3
  python=$(command -v "$python") || die "there is no ${PYTHON:-python3}; set PYTHON to a Python with torch"
  local tool
  for tool in cmake ctest "${CXX:-c++}"; do
    command -v "$tool" >/dev/null || die "$tool is not installed"
  done
  gpus=$("$python" - <<'END'
import importlib.util
import sys
import sysconfig
from pathlib import Path

if not Path(sysconfig.get_path("include"), "Python.h").exists():
    sys.exit(f"{sys.executable} lacks its headers, which python3-dev has")
needed = ("torch", "numpy", "pytest", "safetensors", "torchvision", "transformers")
if missing := [name for name in needed if not importlib.util.find_spec(name)]:
    sys.exit(f"{sys.executable} lacks {', '.join(missing)}")
import torch

if torch.__version__ < (2, 11) or not torch.version.cuda:
    sys.exit(f"torch {torch.__version__} is not a CUDA build of 2.11 or later")
names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
print(f"torch {torch.__version__} of {sys.executable}; GPUs: {names or 'none'}", file=sys.stderr)
print(len(names))
END
  ) || die "set PYTHON to a Python that has them, with a CUDA build of torch 2.11 or later"
}

compile() {
  local options=(-DALLSTEP_BUILD_TESTS=ON -DALLSTEP_BUILD_PYTHON=ON -DALLSTEP_WITH_MPI=OFF
    "-DALLSTEP_PYTHON=$python")
  local suites=(allstep_python allstep_examples runtime_test)
  if [[ -d $carried ]]; then options+=("-DCMAKE_PREFIX_PATH=$carried"); fi
  if [[ ! -f $build/CMakeCache.txt ]] && command -v ninja >/dev/null; then options+=(-G Ninja); fi
  cmake -S "$root" -B "$build" "${options[@]}" "$@" ||
    die "if a library is missing, bring .gpu-deps/ from a machine that has it (--pack)"
  cmake --build "$build" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" \
    --target "${targets[@]}" "${suites[@]}"
  "$build/bin/allstep-bench" --describe
}

# A stage that fails does not keep the later ones from running: time on a GPU is scarce.
summary=()
status=0
stage() {
  local name=$1 start=$SECONDS outcome=passed
  shift
  say "$name"
  "$@" || { outcome=FAILED status=1; }
  summary+=("$(printf '%-7s %4d s  %s' "$outcome" $((SECONDS - start)) "$name")")
}

build_only=false
cmake_options=()
for word in "$@"; do
  case $word in
    --pack) pack; exit ;;
    --build-only) build_only=true ;;
    -D?*) cmake_options+=("$word") ;;
    -h | --help) usage; exit ;;
    *) usage >&2; die "unknown argument $word" ;;
  esac
done

required=${ALLSTEP_REQUIRE_GPUS:-1}
[[ $required =~ ^[1-9][0-9]{0,3}$ ]] || die "ALLSTEP_REQUIRE_GPUS=$required is not a number from 1"
inspect_machine
$build_only || ((gpus >= required)) ||
  die "needs $required GPU(s), but torch sees $gpus; --build-only needs none"

say "Build in $build"
compile "${cmake_options[@]}"
if $build_only; then
  say "Built. --build-only runs no tests."
  exit
fi

cd "$root"
export ALLSTEP_REQUIRE_GPUS=$gpus ALLSTEP_TIMEOUT=${ALLSTEP_TIMEOUT:-60} PYTHONUNBUFFERED=1
unset ALLSTEP_DEVICE_PLUGIN
# That test downloads its model.
export PYTEST_ADDOPTS="-k 'not distilgpt2'"
stage "allstep doctor" timeout 60 "$build/bin/allstep" doctor
stage "Tests labelled gpu and multi-gpu, on $gpus GPU(s)" \
  ctest --test-dir "$build" --label-regex '^(multi-)?gpu$' --no-tests=error --verbose \
  --parallel $((($(nproc) + 1) / 2))
stage "ResNet-50 and GPT-2 beside plain PyTorch and DDP" \
  env ALLSTEP_DEVICE=cuda "PYTHONPATH=$build/python" timeout 180 "$python" benchmarks/device_step.py
stage "A step in C++ beside DDP, on $gpus GPU(s)" \
  timeout 180 "$python" benchmarks/step.py --device cuda --ranks "$gpus" \
  --models mlp-large transformer --turns 7 --build "$build"

say "Summary"
printf '%s\n' "${summary[@]}"
exit $status
