"""Times transformers' generate() on copies of a dumped sample's prompt. Prints JSON."""

import argparse
import json
import time
from pathlib import Path

import torch
from peer import build_model, join
from safetensors.torch import load_file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="only its config.json is read")
    parser.add_argument("dump", type=Path)
    for name in ("prompts", "prompt_tokens", "new_tokens"):
        parser.add_argument(f"--{name}", type=int, required=True)
    options = parser.parse_args(namespace=argparse.Namespace(stack="tuned", trains="all", micro_batch=1))

    model = build_model(options).eval()
    batch = join([load_file(options.dump)] * options.prompts, packs=False)
    ids = batch["input_ids"][:, : options.prompt_tokens]
    inputs = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "mm_token_type_ids": (ids == model.config.image_token_id).int(),
        "pixel_values": batch["pixel_values"],
        "image_grid_thw": batch["image_grid_thw"],
    }
    for _ in ("to warm up", "timed"):
        start = time.perf_counter()
        model.generate(
            **inputs,
            min_new_tokens=options.new_tokens,
            max_new_tokens=options.new_tokens,
            do_sample=False,
            use_cache=True,
        ).cpu()
        seconds = time.perf_counter() - start
    print(json.dumps({"new_tokens_per_second": round(options.prompts * options.new_tokens / seconds)}))


if __name__ == "__main__":
    main()
