#!/usr/bin/env bash
# Builds the parts that need no LibTorch with a sanitizer, and runs their tests.
#
#   scripts/sanitize.sh address,undefined
#   scripts/sanitize.sh thread
set -euo pipefail
cd "$(dirname "$0")/.."

sanitizers=${1:?usage: scripts/sanitize.sh address,undefined|thread}
build=build-${sanitizers%%,*}
cmake -S . -B "$build" -G Ninja -DALLSTEP_SANITIZE="$sanitizers" -DALLSTEP_BUILD_TESTS=ON \
  -DALLSTEP_WITH_TORCH=OFF -DALLSTEP_WITH_MPI=OFF
cmake --build "$build" --parallel "$(nproc)"
ctest --test-dir "$build" --parallel 2 --output-on-failure --no-tests=error -L native
