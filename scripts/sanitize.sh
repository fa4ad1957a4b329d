#!/usr/bin/env bash
# Builds the parts that need no LibTorch with a sanitizer, and runs their tests. With
# ALLSTEP_FULL_SIZE=1, the address sanitizer also gets the runtime's suite on two ranks. The thread
# sanitizer cannot, since it would not see LibTorch's locks.
#
#   scripts/sanitize.sh address,undefined
#   scripts/sanitize.sh thread
set -euo pipefail
cd "$(dirname "$0")/.."

sanitizers=${1:?usage: scripts/sanitize.sh address,undefined|thread}
build=build-${sanitizers%%,*}
cmake -S . -B "$build" -G Ninja -DALLSTEP_SANITIZE="$sanitizers" -DALLSTEP_BUILD_TESTS=ON \
  -DALLSTEP_WITH_TORCH=OFF -DALLSTEP_WITH_CUDA=ON -DALLSTEP_WITH_MPI=OFF
cmake --build "$build" --parallel "$(nproc)"
# More ranks add processes and no threads, so they show the thread sanitizer nothing new.
[[ $sanitizers != thread ]] || export PYTEST_ADDOPTS="-k 'not 4_ranks and not 5_ranks'"
ctest --test-dir "$build" --parallel 2 --output-on-failure --no-tests=error -L native
[[ $sanitizers == address* && -n ${ALLSTEP_FULL_SIZE:-} ]] || exit 0

cmake -S . -B "$build" -DALLSTEP_WITH_TORCH=ON -DALLSTEP_WITH_CUDA=OFF -DALLSTEP_BUILD_EXAMPLES=OFF
cmake --build "$build" --parallel "$(nproc)" --target allstep runtime_test
# LibTorch keeps much until the process ends, which would be reported as leaks. The test that is
# left out counts page faults, of which the sanitizer's shadow memory causes thousands. Another
# needs an allocation to fail.
ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
  GTEST_FILTER=-Shares.AHugeEpochBeginsWithoutTouchingItsMemory \
  ctest --test-dir "$build" --output-on-failure --no-tests=error -R '^runtime_test_on_2$'
