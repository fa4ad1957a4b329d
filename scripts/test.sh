#!/usr/bin/env bash
# Sets up, builds everything and runs the tests. Arguments go to ctest, such as `-R trainer`.
# With CI set, compiler warnings are errors.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh --dev
[[ -f build/CMakeCache.txt ]] || export CMAKE_GENERATOR=Ninja
cmake -S . -B build -DALLSTEP_BUILD_TESTS=ON -DALLSTEP_BUILD_PYTHON=ON ${CI:+-DALLSTEP_WERROR=ON}
cmake --build build --parallel "$(nproc)"
ctest --test-dir build --parallel 2 --output-on-failure --no-tests=error "$@"
