#!/usr/bin/env bash
# Trains a small model from random weights to name a disc's colour and its ground, then asks it about new pictures.
#   run.sh FOLDER_OF_PROGRAMS FOLDER_TO_WRITE
set -euo pipefail
train=$1/vltune-train demo=$2 scripts=$(dirname "$0")

if nvidia-smi -L >/dev/null 2>&1 && [[ $("$train" --version) != *CUDA* ]]; then
    echo "This machine has a GPU, but vltune was built without nvcc, so the demo uses the CPU." >&2
    echo "docs/install.md says how to get the CUDA Toolkit." >&2
fi

show_and_run() {
    printf '\n$ %s\n' "$*" >&2
    "$@"
}

rm -rf "$demo"/{data,model,output}
show_and_run python3 "$scripts/pictures.py" "$demo/data"
show_and_run "$train" init --preset qwen2-vl-tiny --output_dir "$demo/model"
show_and_run "$train" --model_name_or_path "$demo/model" --data_path "$demo/data/train.jsonl" \
    --output_dir "$demo/output" --per_device_train_batch_size 16 --num_train_epochs 3 --learning_rate 2e-3 \
    --warmup_steps 20 --logging_steps 30
show_and_run "$train" report "$demo/output"
show_and_run "$train" predict --model_name_or_path "$demo/output" --data_path "$demo/data/unseen.jsonl" \
    --max_new_tokens 20 >"$demo/output/answers.jsonl"
python3 "$scripts/score.py" "$demo/output/answers.jsonl"
