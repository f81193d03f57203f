#!/usr/bin/env bash
# Installs what is missing from the named lists in scripts/packages/.
#   scripts/setup.sh build test lint    Debian or Ubuntu packages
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

if [[ ${1:-} == python ]]; then
    install_python_packages "$2"
    install_s3_server "$2/seaweedfs"
else
    install_system_packages "$@"
fi
