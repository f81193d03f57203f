#!/usr/bin/env bash
# olmOCR's LoRA run. Any of that project's YAML files can take the place of the one beside this script.
# Further arguments override these. For several GPUs, set LAUNCHER="torchrun --no-python --nproc_per_node 8".
set -euo pipefail
read -ra launcher <<<"${LAUNCHER:-}"

exec "${launcher[@]}" vltune-train --recipe olmocr -c "$(dirname "$0")/olmocr.yaml" "$@"
