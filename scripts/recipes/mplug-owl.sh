#!/usr/bin/env bash
# mPLUG-Owl's LoRA run, with the flags of its first train_it.sh. Run it in that project's folder, after
#   vltune-convert-pickle pretrained.pth pretrained --tokenizer tokenizer.model
# Further arguments override these. For several GPUs, set LAUNCHER="torchrun --no-python --nproc_per_node 8".
set -euo pipefail
read -ra launcher <<<"${LAUNCHER:-}"

exec "${launcher[@]}" vltune-train --recipe mplug-owl \
    --use-lora --use-learnable-tokens --num-learnable-tokens 64 --init-method-std 0.01 \
    --mm-config configs/instruction_tuning/v0.yaml --seq-length 1024 --max-completion-length 0 \
    --tokenizer-type LLaMATokenizer --vocab-file tokenizer.model --dataloader-type xgpt3 --num-workers 32 \
    --train-epochs 3 --train-iters 4236 --micro-batch-size 4 \
    --lr 2e-5 --min-lr 1e-6 --lr-decay-style cosine --lr-warmup-iters 50 --lr-decay-iters 4186 \
    --adam-beta1 0.9 --adam-beta2 0.999 --weight-decay 0.0001 --clip-grad 1.0 \
    --bf16 --flash-attn --no-gradient-accumulation-fusion \
    --eval-iters 50 --eval-interval 50 --log-interval 1 --tensorboard-dir tensorboard/sft \
    --save-interval 250 --save output/sft "$@"
