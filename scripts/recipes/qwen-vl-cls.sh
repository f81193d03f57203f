#!/usr/bin/env bash
# Qwen2-VL-Finetune's classifier, with the flags of its scripts/finetune_cls.sh. Run it in that project's folder.
# Further arguments override these. For several GPUs, set LAUNCHER="torchrun --no-python --nproc_per_node 8".
set -euo pipefail
read -ra launcher <<<"${LAUNCHER:-}"

exec "${launcher[@]}" vltune-train --recipe qwen-vl-cls \
    --model_id Qwen/Qwen2.5-VL-3B-Instruct --freeze_llm True --freeze_vision_tower False --freeze_merger False \
    --num_labels 2 --loss_type cross_entropy \
    --data_path data/train.json --image_folder data/images \
    --eval_path data/eval.json --eval_image_folder data/images \
    --lazy_preprocess True --dataloader_num_workers 4 \
    --num_train_epochs 3 --per_device_train_batch_size 4 --gradient_accumulation_steps 4 \
    --learning_rate 3e-5 --head_lr 4e-5 --merger_lr 2e-5 --vision_lr 6e-6 \
    --lr_scheduler_type cosine --warmup_ratio 0.05 --weight_decay 0.02 --max_grad_norm 1.0 \
    --deepspeed scripts/zero3.json --bf16 True --fp16 False --tf32 True \
    --gradient_checkpointing True --disable_flash_attn2 False \
    --eval_strategy epoch --metric_for_best_model eval_f1 --greater_is_better True --load_best_model_at_end True \
    --logging_steps 1 --report_to tensorboard --save_strategy epoch --output_dir output/qwen_cls "$@"
