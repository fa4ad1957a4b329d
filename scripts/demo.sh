#!/usr/bin/env bash
# Sets up, builds the trainer, and trains a classifier of Fashion-MNIST: on two CPU ranks, or on a
# rank per GPU. Arguments go to `allstep train`.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh
[[ -f build/CMakeCache.txt ]] || cmake -S . -B build -G Ninja
cmake --build build --parallel "$(nproc)" --target allstep allstep-train allstep-bench

ranks=(-n 2)
if build/bin/allstep-bench --describe | grep '^GPUs: [1-9]' >/dev/null; then ranks=(); fi
set -x
exec build/bin/allstep train configs/fashion-mnist.toml "${ranks[@]}" --restart "$@"
