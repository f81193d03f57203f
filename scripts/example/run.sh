#!/usr/bin/env bash
# Tunes the published SmolVLM-256M with LoRA to read receipts into JSON, and scores it on new ones before and after.
# A run that was stopped goes on where it was.
#   PYTHON=A_PYTHON_WITH_PILLOW run.sh FOLDER_OF_PROGRAMS FOLDER_TO_WRITE
set -euo pipefail
train=$1/vltune-train example=$2 scripts=$(dirname "$0")

show_and_run() {
    printf '\n$ %s\n' "$*" >&2
    "$@"
}

# A receipt is legible in one tile, and the checkpoint's own settings would make 17 of it.
model=(--model_name_or_path HuggingFaceTB/SmolVLM-256M-Instruct --do_image_splitting false --longest_edge 512)
asking=(--data_path "$example/data/unseen.jsonl" --metrics "json_match,exact_match" --max_new_tokens 64)

show_and_run "$PYTHON" "$scripts/receipts.py" "$example/data" 64 20
show_and_run "$train" predict "${model[@]}" "${asking[@]}" --output_file "$example/before.jsonl"
show_and_run "$train" "${model[@]}" --data_path "$example/data/train.jsonl" --output_dir "$example/output" \
    --lora_enable --per_device_train_batch_size 2 --num_train_epochs 1 --learning_rate 5e-4 --warmup_steps 2 \
    --logging_steps 4
show_and_run "$train" predict "${model[@]}" --adapter "$example/output" "${asking[@]}" --output_file "$example/after.jsonl"
"$PYTHON" "$scripts/compare.py" "$example/before.jsonl" "$example/after.jsonl"
