#!/usr/bin/env bash
# Copies the libraries that an installed tree needs into its lib/vltune, so that it runs wherever it is unpacked.
# Left to the host: glibc and libstdc++, which must match its loader, and NVIDIA's, which must match its driver.
set -euo pipefail
tree=$1
left_out='^(ld-linux|lib(c|m|dl|rt|pthread|resolv|mvec|stdc\+\+|gcc_s)\.so|libcu(da|blas)|libnccl|libnvidia)'

mkdir -p "$tree/lib/vltune"
find "$tree/bin" "$tree/lib/vltune" -type f \( -name 'vltune-prep' -o -name 'vltune-train' -o -name '*.so' \) -exec ldd {} + |
    awk '$2 == "=>" { print $1, $3 }' | sort -u | while read -r name path; do
    [[ $name =~ $left_out ]] && continue
    [[ -f $path ]] || { echo "$name is not installed here, so it cannot be bundled" >&2; exit 1; }
    [[ -e $tree/lib/vltune/$name ]] && continue
    cp -L "$path" "$tree/lib/vltune/$name"
    patchelf --set-rpath "\$ORIGIN" "$tree/lib/vltune/$name"
done
