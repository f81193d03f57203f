#!/usr/bin/env bash
# StreamingVLM's first stage, with the flags of its scripts/sft_stage_1.sh. Run it in that project's folder.
# Further arguments override these. For several GPUs, set LAUNCHER="torchrun --no-python --nproc_per_node 8".
set -euo pipefail
read -ra launcher <<<"${LAUNCHER:-}"

data=${DATASET_PATH:?set it to the folder of Inf-Stream-Train}
export VIDEO_MIN_PIXELS=78400 VIDEO_MAX_PIXELS=19267584 FPS_MAX_FRAMES=480
name=StreamingVLM_SFT_stage_1_e1_lr1e-5_ps512_pw512

exec "${launcher[@]}" vltune-train --recipe streaming-vlm \
    --pretrained_model_name_or_path Qwen/Qwen2.5-VL-7B-Instruct --do_train True \
    --train_annotation_paths "$data"/train_{s12w24,s12w24,livecc}_with_seeks.jsonl \
    --eval_annotation_paths "$data"/valid_{s12w24,s12w24,livecc}_with_seeks.jsonl \
    --text_sink 512 --text_sliding_window 512 --dataloader_num_workers 32 --ignore_data_skip False \
    --num_train_epochs 1 --per_device_train_batch_size 1 --gradient_accumulation_steps 64 \
    --optim adamw_torch --learning_rate 1e-5 --lr_scheduler_type cosine --warmup_ratio 0.03 \
    --deepspeed ./scripts/zero3.json --bf16 True --tf32 True --gradient_checkpointing True --use_liger_kernel True \
    --eval_strategy steps --eval_steps 100 --per_device_eval_batch_size 1 --prediction_loss_only true \
    --metric_for_best_model eval_loss --greater_is_better False --load_best_model_at_end False \
    --logging_steps 1 --report_to wandb \
    --save_strategy steps --save_steps 20 --save_total_limit 10 --save_on_each_node True \
    --run_name "$name" --output_dir "checkpoints/${name}_$(date +%Y%m%d_%H%M%S)" --overwrite_output_dir True "$@"
