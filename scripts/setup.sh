#!/usr/bin/env bash
# Installs what is missing from the named lists in scripts/packages/.
#   scripts/setup.sh build test lint    Debian or Ubuntu packages; with `build` also Arrow, unless PARQUET=0
#   scripts/setup.sh python FOLDER      a virtual environment in FOLDER
set -euo pipefail
lists=$(dirname "$0")/packages

install_system_packages() {
    local list package wanted=() missing=() sudo=()
    for list in "$@"; do
        mapfile -t -O "${#wanted[@]}" wanted < <(grep -v '^#' "$lists/$list.txt")
    done
    if ! command -v apt-get >/dev/null; then
        echo "This is not Debian or Ubuntu. Going on as if you had the equivalents of: ${wanted[*]}" >&2
        return
    fi
    for package in "${wanted[@]}"; do
        dpkg-query -W -f '${Status}\n' "$package" 2>/dev/null | grep 'ok installed' >/dev/null || missing+=("$package")
    done
    ((${#missing[@]})) || return 0

    echo "Installing ${missing[*]}" >&2
    if ((EUID != 0)); then
        command -v sudo >/dev/null || { echo "That needs root, and there is no sudo." >&2; exit 1; }
        sudo=(sudo)
    fi
    "${sudo[@]}" apt-get update -qq
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

install_python_packages() {
    local folder=$1 certificates=/etc/ssl/certs/ca-certificates.crt
    cat "$lists"/python{,-data}.txt | cmp -s - "$folder/installed.txt" && return
    echo "Installing the tests' Python packages into $folder (about 6 GB)" >&2
    [[ -x $folder/bin/uv ]] || { python3 -m venv "$folder" && "$folder/bin/pip" install -q --disable-pip-version-check uv; }
    # uv trusts only its own certificates unless told of the system's, which a company's mirror needs.
    [[ ! -f $certificates ]] || export SSL_CERT_FILE=${SSL_CERT_FILE:-$certificates}
    "$folder/bin/uv" pip install -q --python "$folder/bin/python" -r "$lists/python.txt"
    "$folder/bin/uv" pip install -q --python "$folder/bin/python" --no-deps -r "$lists/python-data.txt"
    cat "$lists"/python{,-data}.txt >"$folder/installed.txt"
}

# Debian has no S3 server. Without this one, the tests that need it are skipped.
install_s3_server() {
    [[ -x $1/bin/weed ]] || ! command -v micromamba >/dev/null || micromamba create -q -y -p "$1" -c conda-forge seaweedfs
}

# Only the headers and two libraries are kept. None of them needs Python.
take_arrow_from_wheel() {
    local folder=$1 wheel=$2 work=$1.partial
    rm -rf "$work" && mkdir -p "$work/arrow" && python3 -m venv "$work/pip" &&
        "$work/pip/bin/pip" install -q --disable-pip-version-check --no-compile --no-deps --only-binary :all: \
            --target "$work/wheel" "$wheel" &&
        mv "$work"/wheel/pyarrow/{include,libarrow.so.*,libparquet.so.*} "$work"/wheel/pyarrow-*/licenses/*.txt "$work/arrow" &&
        echo "$wheel" >"$work/arrow/installed" && rm -rf "$folder" && mv "$work/arrow" "$folder" && rm -rf "$work"
}

install_arrow() {
    local oldest=23 folder=${ARROW_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/vltune/arrow} wheel offered
    wheel=$(grep '^pyarrow==' "$lists/python.txt")
    if pkg-config --exists "parquet >= $oldest" || grep -qsx "$wheel" "$folder/installed"; then
        return
    fi
    offered=$(apt-cache policy libparquet-dev 2>/dev/null | sed -n 's/^ *Candidate: \([0-9]*\)\..*/\1/p' || true)
    if ((${offered:-0} >= oldest)); then
        install_system_packages parquet
        return
    fi
    echo "Taking Arrow's libraries from the wheel $wheel into $folder" >&2
    take_arrow_from_wheel "$folder" "$wheel" || echo "That failed, so this build will not read Parquet." >&2
}

if [[ ${1:-} == python ]]; then
    install_python_packages "$2"
    install_s3_server "$2/seaweedfs"
else
    install_system_packages "$@"
    [[ " $* " != *" build "* || ${PARQUET:-} == 0 ]] || install_arrow
fi
