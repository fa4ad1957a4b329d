#!/usr/bin/env bash
# Checks allstep on a GPU machine, with the torch that is installed there. See --help.
set -euo pipefail
here=$(dirname "${BASH_SOURCE[0]}")

python=${PYTHON:-$here/../.venv/bin/python3}
[[ -n ${PYTHON:-} || -x $python ]] || python=python3
if ! command -v "$python" >/dev/null; then
  echo "gpu-check: there is no $python; set PYTHON to a Python with torch" >&2
  exit 2
fi
PYTHONPATH=$here${PYTHONPATH:+:$PYTHONPATH} exec "$python" -u -m gpu_check "$@"
