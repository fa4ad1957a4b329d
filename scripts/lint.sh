#!/usr/bin/env bash
# Runs the formatters' checks, the linters and the type checker. It needs scripts/test.sh's build.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PWD/.venv/bin:$PATH

files() { git ls-files -z --cached --others --exclude-standard -- "$@"; }

ruff check
ruff format --check
mypy
files '*.cpp' '*.h' | xargs -0 clang-format --dry-run --Werror
files '*.cpp' | xargs -0 -n 1 -P "$(nproc)" clang-tidy -p build --quiet --extra-arg=-w
