#!/usr/bin/env bash
# Makes a Debian package of an installed tree: deb.sh TREE NAME VERSION SUMMARY OUTPUT_FOLDER [RECOMMENDS]
set -euo pipefail
tree=$(realpath "$1") name=$2 version=$3 summary=$4 output=$5 recommends=${6:-}

# dpkg-shlibdeps insists on a source package around it. NVIDIA's libraries may come from no package at all.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/debian"
touch "$work/debian/control"
mapfile -t programs < <(find "$tree" -type f \( -name 'vltune-prep' -perm -u+x -o -name 'vltune-train' -perm -u+x -o -name '*.so' \))
depends=$(cd "$work" && dpkg-shlibdeps -l"$tree/usr/lib/vltune" -O --ignore-missing-info --warnings=0 "${programs[@]}" | sed 's/^shlibs:Depends=//')

mkdir -p "$tree/DEBIAN"
cat > "$tree/DEBIAN/control" <<CONTROL
Package: $name
Version: $version
Architecture: $(dpkg --print-architecture)
Maintainer: vltune maintainers
Section: science
Priority: optional
Installed-Size: $(du -sk "$tree" | cut -f1)
Depends: $depends${recommends:+
Recommends: $recommends}
Description: $summary
CONTROL
dpkg-deb -Zzstd --root-owner-group --build "$tree" "$output"
