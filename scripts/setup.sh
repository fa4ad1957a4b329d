#!/usr/bin/env bash
# Installs what is missing for building allstep. Safe to repeat.
#
#   scripts/setup.sh         system packages, and a Python with torch in .venv/
#   scripts/setup.sh --dev   also what the tests, benchmarks and linters need
#
# With LibTorch_ROOT set, the build uses that LibTorch, and only --dev makes a .venv/.
set -euo pipefail
cd "$(dirname "$0")/.."

packages=(ccache cmake dataset-fashion-mnist g++ libcxxopts-dev libdeflate-dev libexif-dev
          libhwy-dev libjpeg-dev libopenmpi-dev libpng-dev libtomlplusplus-dev libutfcpp-dev
          libzip-dev libzstd-dev nettle-dev ninja-build nlohmann-json3-dev openmpi-bin python3-venv
          zlib1g-dev)
wheels=(torch==2.14.1 numpy safetensors cloudpickle duckdb pyarrow 'tokenizers<1')
dev=${1-}
case $dev in
  "") [[ -z ${LibTorch_ROOT-} ]] || wheels=() ;;
  --dev)
    packages+=(fortunes git iproute2 libgtest-dev nftables pocketsphinx-en-us python3-dev
               shellcheck util-linux)
    mapfile -t -O ${#wheels[@]} wheels < <(grep -v '^#' scripts/requirements-dev.txt) ;;
  *) echo "usage: scripts/setup.sh [--dev]" >&2; exit 2 ;;
esac

say() { echo "setup: $*"; }
fail() { say "$*" >&2; exit 1; }

install_packages() {
  if ! command -v apt-get >/dev/null; then
    say "this system has no apt, so install its equivalents of these Debian packages yourself:"
    printf '  %s\n' "${packages[@]}"
    for tool in c++ cmake ninja python3; do
      command -v $tool >/dev/null || fail "$tool is missing"
    done
    return
  fi
  local missing=() root=() package
  for package in "${packages[@]}"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "there is no sudo; as root, run: apt-get install ${missing[*]}"
    root=(sudo)
  fi
  say "installing with apt: ${missing[*]}"
  # One unreachable source fails the update, though the others may have all that is needed.
  "${root[@]}" apt-get update -qq || say "apt-get update failed; going on with the lists at hand"
  "${root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

install_wheels() {
  ((${#wheels[@]})) || return 0
  local record=.venv/allstep-installed.txt missing=() wheel
  if ! .venv/bin/python -c 'import pip' 2>/dev/null; then
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
      fail "python3 must be 3.10 or later, or LibTorch_ROOT must name a LibTorch"
    say "making .venv/"
    python3 -m venv .venv
    rm -f $record
  fi
  for wheel in "${wheels[@]}"; do
    grep -qsxF "$wheel" $record || missing+=("$wheel")
  done
  ((${#missing[@]})) || return 0
  say "installing into .venv/ (torch with its CUDA libraries takes 5 GB): ${missing[*]}"
  .venv/bin/python -m pip install -q --disable-pip-version-check --no-compile "${missing[@]}" ||
    fail "pip failed. Without the torch wheel, set LibTorch_ROOT to any LibTorch 2.11 or later," \
         "such as a conda environment with conda-forge's libtorch."
  # Tests and benchmarks import torch many times, and Python may be set to keep no bytecode. A few
  # of the wheels' files are for other versions of Python, and do not compile.
  [[ -z $dev ]] || .venv/bin/python -m compileall -qq -j0 .venv/lib || true
  printf '%s\n' "${missing[@]}" >>$record
}

install_packages
install_wheels
say "done"
