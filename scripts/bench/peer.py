"""Times a training step in PyTorch, on samples that `vltune-prep dump` wrote. Prints one line of JSON.

Every choice favours the peer: its batches wait on the GPU, need no padding, and its optimizer state is bf16.

  recipe    Liger kernels and gradient checkpointing, as the public training scripts run
  tuned     Liger kernels, no checkpointing, logits for labelled rows only
  compiled  as tuned, with torch.compile on every block in place of Liger
"""

import argparse
import itertools
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as functional
from safetensors.torch import load_file
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AutoConfig, AutoModelForImageTextToText
from workloads import SAMPLES_PER_STEP

PACK_TOKENS = 12288
Batch = dict[str, Any]


def packed_attention(
    module: Any, query: Any, key: Any, value: Any, *_: Any, scaling: float, **spans: Any
) -> Any:
    """Attention within each span. Spans of one length go to cuDNN as a batch, others to FlashAttention."""
    edges, longest = spans["cu_seq_lens_q"], spans["max_length_q"]
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    count = len(edges) - 1
    if not module.is_causal and count * longest == len(query):
        query, key, value = (x.unflatten(0, (count, -1)).transpose(1, 2) for x in (query, key, value))
        return functional.scaled_dot_product_attention(query, key, value, scale=scaling).transpose(1, 2), None
    window = (-1, 0 if module.is_causal else -1)
    return varlen_attn(
        query, key, value, edges, edges, longest, longest, scale=scaling, window_size=window
    ), None


def use_liger(model: Any) -> None:
    from liger_kernel.transformers import _apply_liger_kernel_to_instance, liger_rotary_pos_emb

    _apply_liger_kernel_to_instance(model, rope=False, fused_linear_cross_entropy=False)
    # Liger's own switch for the rotary embedding patches a function that transformers 5.17 does not call.
    vars(sys.modules[type(model).__module__])["apply_rotary_pos_emb"] = liger_rotary_pos_emb


def takes_tiles(model: Any) -> bool:
    return hasattr(model.model, "connector")


def parts_of(model: Any) -> tuple[Any, Any, Any]:
    """The tower, its blocks and the decoder."""
    if takes_tiles(model):
        return model.model.vision_model, model.model.vision_model.encoder.layers, model.model.text_model
    return model.model.visual, model.model.visual.blocks, model.model.language_model


def tile_features(model: Any, tiles: Any) -> Any:
    """SmolVLM's tower, without the masks and the waits that transformers spends on padded tiles."""
    tower, blocks, _ = parts_of(model)
    convolution, side = tower.embeddings.patch_embedding, tower.embeddings.patch_size
    patches = tiles.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 1, 4, 5).flatten(3)
    x = functional.linear(patches.flatten(1, 2), convolution.weight.flatten(1), convolution.bias)
    x = x + tower.embeddings.position_embedding.weight
    for block in blocks:
        x = block(x, None)
    return model.model.connector(tower.post_layernorm(x))


def choose_trained(model: Any, trains: str) -> None:
    if trains == "lora":
        from peft import LoraConfig, inject_adapter_in_model

        targets = r".*(language|text)_model.*\.(q|k|v|o|gate|up|down)_proj"
        inject_adapter_in_model(LoraConfig(r=16, lora_alpha=32, target_modules=targets), model)
    elif trains == "llm":
        for name, parameter in parts_of(model)[0].named_parameters():
            parameter.requires_grad_("merger" in name)


def build_model(options: argparse.Namespace) -> Any:
    config = AutoConfig.from_pretrained(options.model)
    config.text_config.use_cache = False
    with torch.device("cuda"):
        model = AutoModelForImageTextToText.from_config(
            config, dtype=torch.bfloat16, attn_implementation="sdpa"
        )
    tower, tower_blocks, decoder = parts_of(model)
    packs = options.micro_batch == 0

    AttentionInterface.register("packed_flash", packed_attention)  # "flash" makes the tower pass its spans
    if packs:
        decoder.config._attn_implementation_internal = "packed_flash"
    if not takes_tiles(model):
        tower.config._attn_implementation_internal = "packed_flash"
        convolution = tower.patch_embed.proj  # far slower than the same product as a matrix
        tower.patch_embed.forward = lambda x: functional.linear(
            x, convolution.weight.flatten(1), convolution.bias
        )

    if options.stack != "compiled":
        use_liger(model)
    choose_trained(model, options.trains)
    if options.stack == "recipe":
        for part in (tower, decoder) if options.trains == "all" else (decoder,):
            part.gradient_checkpointing_enable({"use_reentrant": False})
    if options.stack == "compiled":
        for block in [*tower_blocks, *decoder.layers]:
            block.compile(dynamic=packs)
    return model.train()


def join(samples: list[Batch], packs: bool) -> Batch:
    """The samples side by side, or with `packs` end to end in one row."""
    rows = 1 if packs else len(samples)
    batch = {
        name: torch.cat([sample[name] for sample in samples], dim=-(name == "position_ids"))
        for name in samples[0]
    }
    batch["input_ids"] = batch["input_ids"].view(rows, -1)
    batch["position_ids"] = batch["position_ids"].view(3, rows, -1).long()
    batch["labels"] = batch["labels"].roll(-1)
    batch["labelled"] = (batch["labels"] != -100).nonzero().flatten()
    batch.pop("second_per_grid_ts", None)
    batch = {
        name: x.to("cuda", torch.bfloat16 if x.is_floating_point() else x.dtype) for name, x in batch.items()
    }
    if packs:
        sizes = [len(sample["input_ids"]) for sample in samples]
        edges = torch.tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32, device="cuda")
        batch["spans"] = {"cu_seq_lens_q": edges, "max_length_q": max(sizes)}
    return batch


def read_step(options: argparse.Namespace) -> list[Batch]:
    samples = [load_file(path) for path in sorted(options.dumps.glob("*.safetensors"))]
    if options.micro_batch:
        return [join(samples[: options.micro_batch], packs=False)] * (SAMPLES_PER_STEP // options.micro_batch)
    count = -(-sum(len(sample["input_ids"]) for sample in samples) // PACK_TOKENS)
    samples.sort(key=lambda sample: len(sample["input_ids"]))
    return [join(samples[first::count], packs=True) for first in range(count)]


def hidden_states(model: Any, batch: Batch) -> Any:
    if takes_tiles(model):
        features = tile_features(model, batch["pixel_values"])
        return model.model(
            batch["input_ids"], image_hidden_states=features, use_cache=False
        ).last_hidden_state
    inputs = {name: x for name, x in batch.items() if name not in ("labels", "labelled", "spans")}
    if "spans" not in batch:
        return model.model(**inputs).last_hidden_state
    # The spans are the decoder's alone, and the whole model would hand them to the tower too.
    hook = model.model.language_model.register_forward_pre_hook(
        lambda _, words, named: (words, {**named, **batch["spans"]}), with_kwargs=True
    )
    with hook:
        return model.model(**inputs).last_hidden_state


def loss_of(model: Any, batch: Batch, stack: str) -> Any:
    hidden = hidden_states(model, batch).flatten(0, 1)
    if stack == "recipe":
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        return liger_fused_linear_cross_entropy(hidden, model.lm_head.weight, batch["labels"])
    rows = batch["labelled"]
    return functional.cross_entropy(model.lm_head(hidden[rows]).float(), batch["labels"][rows])


def time_step(model: Any, optimizer: Any, batches: list[Batch], stack: str) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for batch in batches:
        loss = loss_of(model, batch, stack)
        loss.backward()
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    optimizer.zero_grad()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    if not loss.isfinite():
        raise SystemExit("the peer's loss is not finite, so its timing means nothing")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", type=Path, required=True, help="only its config.json is read")
    parser.add_argument("--dumps", type=Path, required=True)
    parser.add_argument("--trains", choices=["llm", "all", "lora"], default="llm")
    parser.add_argument("--stack", choices=["recipe", "tuned", "compiled"], default="compiled")
    parser.add_argument("--micro_batch", type=int, default=8, help="0 packs samples of different lengths")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    options = parser.parse_args()

    torch.manual_seed(0)
    model, batches = build_model(options), read_step(options)
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=1e-5, fused=True)
    seconds = [time_step(model, optimizer, batches, options.stack) for _ in range(1 + options.steps)]
    tokens = sum(batch["input_ids"].numel() for batch in batches)
    figures = {
        "gpu": torch.cuda.get_device_name(),
        "tokens_per_second": round(tokens / statistics.median(seconds[1:])),
        "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
