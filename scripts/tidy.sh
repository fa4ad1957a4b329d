#!/usr/bin/env bash
# Runs clang-tidy on all C++. It needs scripts/test.sh's build.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PWD/.venv/bin:$PATH

# What the compiler is given, mostly batches of files, and then each file that is in none of those.
mapfile -t units < <(sed -n 's/^ *"file": "\([^"]*\)".*/\1/p' build/compile_commands.json | sort -u)
((${#units[@]})) || exit 1
covered=$(printf '%s\n' "${units[@]}"; sed -n 's/^#include "\(.*\.cpp\)"/\1/p' "${units[@]}")
while IFS= read -r -d '' file; do
  grep -qF "/$file" <<<"$covered" || units+=("$file")
done < <(git ls-files -z --cached --others --exclude-standard -- '*.cpp')
printf '%s\0' "${units[@]}" | xargs -0 -n 1 -P "$(nproc)" clang-tidy -p build --quiet --extra-arg=-w
