# The settings of olmOCR's qwen2vl-2b.yaml, on local files. The paths and save.path may be s3:// addresses.
model: {name_or_path: Qwen/Qwen2-VL-2B-Instruct, arch: causal}
lora:
  {rank: 32, alpha: 32, dropout: 0.05, task_type: causal_lm,
   target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]}

train_data:
  seed: 1337
  sources:
    - {name: pages, size: 100_000, backend: [openai],
       query_glob_path: "train/requests/*.jsonl", response_glob_path: "train/results/*.json"}
valid_data:
  sources:
    - {name: other_pages, size: 100_000, backend: [openai],
       query_glob_path: "valid/requests/*.jsonl", response_glob_path: "valid/results/*.json"}
max_workers: 1

hparams:
  max_steps: 200
  batch_size: 1
  gradient_accumulation_steps: 4
  gradient_checkpointing: true
  pad_multiple_of: 16
  optim: adamw_torch
  learning_rate: 3e-4
  lr_scheduler: cosine
  warmup_ratio: 0.03
  weight_decay: 0.01
  clip_grad_norm: 1.0
  log_every_steps: 5
  eval_every_steps: 100
  eval_batch_size: 1

save:
  path: results
  save_every_steps: ${hparams.eval_every_steps}
wandb: {project: pdelfin}
generate: {max_length: 4096}
