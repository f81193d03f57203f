"""Times an update of DPO or GRPO in PyTorch, on samples that `vltune-prep dump` wrote. Prints a line of JSON.

As in TRL, each answer is a whole sample with its own picture and prompt. All else is peer.py's `compiled`
stack with LoRA. GRPO's answers are given, so generating them costs the peer nothing.
"""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as functional
from peer import Batch, build_model, hidden_states, read_step
from peft.tuners.tuners_utils import BaseTunerLayer
from workloads import SAMPLES_PER_STEP


def log_probs(model: Any, batch: Batch) -> Any:
    """A row for each answer."""
    rows = batch["labelled"]
    logits = model.lm_head(hidden_states(model, batch).flatten(0, 1)[rows]).float()
    losses = functional.cross_entropy(logits, batch["labels"][rows], reduction="none")
    return -losses.view(len(batch["input_ids"]), -1)


def switch_adapters(model: Any, on: bool) -> None:
    for module in model.modules():
        if isinstance(module, BaseTunerLayer):
            module.enable_adapters(on)


def preference_loss(model: Any, batch: Batch) -> Any:
    switch_adapters(model, False)
    with torch.no_grad():
        reference = log_probs(model, batch)
    switch_adapters(model, True)
    ratios = (log_probs(model, batch) - reference).sum(1)
    return functional.softplus(0.1 * (ratios[1::2] - ratios[::2])).mean()


def policy_loss(model: Any, batch: Batch) -> Any:
    now = log_probs(model, batch)
    advantages = torch.randn(len(now), 1, device=now.device)
    return -(torch.exp(now - now.detach()) * advantages).mean()


def time_update(model: Any, optimizer: Any, batches: list[Batch], task: str) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for batch in batches:
        (preference_loss if task == "dpo" else policy_loss)(model, batch).backward()
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0, error_if_nonfinite=True)
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=["dpo", "grpo"], required=True)
    parser.add_argument("--model", type=Path, required=True, help="only its config.json is read")
    parser.add_argument("--dumps", type=Path, required=True)
    parser.add_argument("--micro_batch", type=int, default=8)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.set_defaults(trains="lora", stack="compiled")
    options = parser.parse_args()

    torch.manual_seed(0)
    model, batches = build_model(options), read_step(options)
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=1e-6, fused=True)
    seconds = [time_update(model, optimizer, batches, options.task) for _ in range(1 + options.steps)]
    figures = {
        "gpu": torch.cuda.get_device_name(),
        "answers_per_second": round(SAMPLES_PER_STEP / statistics.median(seconds[1:]), 1),
        "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
