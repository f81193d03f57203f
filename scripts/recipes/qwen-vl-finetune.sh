#!/usr/bin/env bash
# Qwen2-VL-Finetune's LoRA run, with the flags of its scripts/finetune_lora.sh. Run it in that project's folder.
# Further arguments override these. For several GPUs, set LAUNCHER="torchrun --no-python --nproc_per_node 8".
set -euo pipefail
read -ra launcher <<<"${LAUNCHER:-}"

exec "${launcher[@]}" vltune-train --recipe qwen-vl-finetune \
    --model_id Qwen/Qwen2.5-VL-3B-Instruct --freeze_llm True --freeze_vision_tower False --freeze_merger False \
    --lora_enable True --lora_rank 64 --lora_alpha 64 --lora_dropout 0.05 --use_dora False \
    --lora_namespan_exclude "['lm_head', 'embed_tokens']" --num_lora_modules -1 \
    --data_path data/train.json --image_folder data/images \
    --image_min_pixels $((256 * 28 * 28)) --image_max_pixels $((1280 * 28 * 28)) \
    --lazy_preprocess True --remove_unused_columns False --dataloader_num_workers 4 \
    --num_train_epochs 1 --per_device_train_batch_size 4 --gradient_accumulation_steps 4 \
    --learning_rate 1e-4 --merger_lr 1e-5 --vision_lr 2e-6 \
    --lr_scheduler_type cosine --warmup_ratio 0.03 --weight_decay 0.1 \
    --deepspeed scripts/zero3_offload.json --bf16 True --fp16 False --tf32 True \
    --gradient_checkpointing True --use_liger True --disable_flash_attn2 False \
    --logging_steps 1 --report_to tensorboard \
    --save_strategy steps --save_steps 200 --save_total_limit 10 --output_dir output/testing_lora "$@"
