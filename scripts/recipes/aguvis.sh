#!/usr/bin/env bash
# Aguvis's first stage, with the flags of its scripts/train.sh. Run it in that project's folder.
# Further arguments override these. For several GPUs, set LAUNCHER="torchrun --no-python --nproc_per_node 8".
set -euo pipefail
read -ra launcher <<<"${LAUNCHER:-}"

exec "${launcher[@]}" vltune-train --recipe aguvis \
    --model_name_or_path Qwen/Qwen2-VL-7B-Instruct --freeze_visual_encoder True \
    --data_path data/stage1.yaml --image_folder data/aguvis/images/ \
    --model_max_length 8192 --group_by_modality_length True --dataloader_num_workers 8 \
    --num_train_epochs 1 --per_device_train_batch_size 2 --gradient_accumulation_steps 1 \
    --learning_rate 1e-5 --lr_scheduler_type cosine --warmup_ratio 0.03 --weight_decay 0. \
    --deepspeed ./scripts/zero3.json --bf16 True --tf32 True --gradient_checkpointing True \
    --eval_strategy no --per_device_eval_batch_size 4 --logging_steps 1 \
    --save_strategy no --save_steps 20000 --save_total_limit 1 \
    --output_dir results/aguvis/checkpoints/Qwen2-VL-7B-Instruct-sft-stage1 "$@"
