#!/usr/bin/env bash
# Runs the checks that need no build: the formatters, ruff, shellcheck, mypy and mkdocs.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PWD/.venv/bin:$PATH

files() { git ls-files -z --cached --others --exclude-standard -- "$@"; }

ruff check
ruff format --check
files '*.cpp' '*.h' | xargs -0 clang-format --dry-run --Werror
files '*.sh' .ci/run | xargs -0 shellcheck
mypy
mkdocs build --strict
