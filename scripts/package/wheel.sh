#!/usr/bin/env bash
# Makes a wheel that brings its libraries, but for glibc, libstdc++ and NVIDIA's: wheel.sh TOOLS_FOLDER OUTPUT_FOLDER
set -euo pipefail
scripts=$(realpath "$(dirname "$0")/..") tools=$1 output=$2

[[ -x $tools/bin/pip ]] || python3 -m venv "$tools"
"$tools/bin/pip" install -q --disable-pip-version-check -r "$scripts/packages/python-wheel.txt"
PATH=$tools/bin:$PATH

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
(cd "$scripts/python" && hatchling build --target wheel --directory "$work" >/dev/null)
auditwheel repair --exclude 'libcublas*' --wheel-dir "$output" "$work"/*.whl 2>"$work/log" || { cat "$work/log" >&2; exit 1; }
sed -n 's/.*wheel written to /pip install /p' "$work/log"
