#!/usr/bin/env python3
"""Turns pickled weights into a folder that vltune reads. Needs torch and safetensors.

SOURCE is a model's or an adapter's folder with .bin files, or the one .pth file of mPLUG-Owl's first release.
Pickles are loaded with `weights_only`, which runs none of their code.
"""

import argparse
import json
import math
import os
import pickle
import re
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

Tensors = dict[str, Any]

ADAPTER_PICKLES = ("adapter_model.bin", "non_lora_state_dict.bin")
TOWER_LAYER = "vision_model.encoder.layers.{}."
ABSTRACTOR_MLP = "abstractor.encoder.layers.0.crossattention.output.mlp.w1.weight"
FIRST_RELEASE_NAMES = {
    "vision_model.pre_layernorm.": "vision_model.embeddings.pre_layernorm.",
    ".layer_norm1.": ".input_layernorm.",
    ".layer_norm2.": ".post_attention_layernorm.",
    ".self_attn.out_proj.": ".self_attn.dense.",
}


def load(path: Path) -> Tensors:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as cause:
        raise SystemExit(f"{path}: damaged, or not plain tensors ({type(cause).__name__})") from cause
    if not isinstance(content, dict) or not all(torch.is_tensor(value) for value in content.values()):
        raise SystemExit(f"{path}: not a flat dictionary of tensors")
    return {
        name: tensor for name, tensor in content.items() if not name.endswith((".inv_freq", ".position_ids"))
    }


def save(tensors: Tensors, path: Path) -> None:
    """safetensors takes no two tensors that share memory."""
    seen = set()
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = (tensor.clone() if storage in seen else tensor).contiguous()
        seen.add(storage)
    save_file(tensors, path, metadata={"format": "pt"})


def fold_adapters(tensors: Tensors, alpha: float) -> Tensors:
    """mPLUG-Owl's LoRA runs save the whole wrapped model, with the adapters beside the weights."""
    plain = {
        re.sub(r"^base_model\.model\.|\.default|\.base_layer", "", name): t for name, t in tensors.items()
    }
    modules = [name.removesuffix(".lora_A.weight") for name in plain if name.endswith(".lora_A.weight")]
    for module in modules:
        a, b = (plain.pop(f"{module}.lora_{factor}.weight").float() for factor in "AB")
        weight = plain[f"{module}.weight"]
        plain[f"{module}.weight"] = (weight.float() + alpha / len(a) * b @ a).to(weight.dtype)
    if modules:
        print(f"Folded {len(modules)} LoRA adapters into their weights, with alpha {alpha:g}")
    return plain


def count_layers(tensors: Tensors, prefix: str) -> int:
    return len({name.removeprefix(prefix).split(".")[0] for name in tensors if name.startswith(prefix)})


def rename_first_release(tensors: Tensors, heads: int) -> Tensors:
    """To the Hugging Face layout, where the tower's queries, keys and values take turns head by head."""
    for old, new in FIRST_RELEASE_NAMES.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    start = "vision_model.embeddings."
    patches = tensors.pop(start + "patch_embedding.weight")
    side = math.isqrt(patches.shape[1] // 3)
    tensors[start + "patch_embed.weight"] = patches.reshape(-1, 3, side, side)
    tensors[start + "cls_token"] = tensors.pop(start + "class_embedding").reshape(1, 1, -1)
    tensors[start + "position_embedding"] = tensors[start + "position_embedding"][None]
    for layer in range(count_layers(tensors, "vision_model.encoder.layers.")):
        attention = TOWER_LAYER.format(layer) + "self_attn."
        for kind in ("weight", "bias"):
            parts = [
                tensors.pop(f"{attention}{part}_proj.{kind}").unflatten(0, (heads, -1)) for part in "qkv"
            ]
            tensors[f"{attention}query_key_value.{kind}"] = torch.stack(parts, dim=1).flatten(0, 2)
    return tensors


def first_release_config(tensors: Tensors, heads: int, decoder_heads: int) -> dict[str, Any]:
    def stack(prefix: str, up: str, head_count: int) -> dict[str, int]:
        mlp_width, width = tensors[f"{prefix}0.{up}.weight"].shape
        layers = count_layers(tensors, prefix)
        return dict(
            num_hidden_layers=layers,
            hidden_size=width,
            intermediate_size=mlp_width,
            num_attention_heads=head_count,
        )

    table = tensors["language_model.model.embed_tokens.weight"]
    patch = tensors["vision_model.embeddings.patch_embed.weight"].shape[-1]
    side = math.isqrt(tensors["vision_model.embeddings.position_embedding"].shape[1] - 1)
    tower = stack("vision_model.encoder.layers.", "mlp.fc1", heads)
    abstractor = stack("abstractor.encoder.layers.", "crossattention.output.mlp.w1", heads)
    decoder = stack("language_model.model.layers.", "mlp.up_proj", decoder_heads)
    return {
        "architectures": ["MplugOwlForConditionalGeneration"],
        "model_type": "mplug-owl",
        "torch_dtype": str(table.dtype).removeprefix("torch."),
        "num_query_tokens": tensors["query_tokens"].shape[1],
        "vision_config": {**tower, "patch_size": patch, "image_size": side * patch},
        "visual_abstractor_config": {
            **abstractor,
            "add_bias_kv": any(n.endswith(".bias_k") for n in tensors),
        },
        "text_config": {
            **decoder,
            "model_type": "llama",
            "vocab_size": len(table),
            "bos_token_id": 1,
            "eos_token_id": 2,
        },
    }


def convert_first_release(options: argparse.Namespace, output: Path) -> None:
    if not options.tokenizer:
        raise SystemExit(
            f"{options.source}: the first release has no tokenizer; give LLaMA's with --tokenizer"
        )
    tensors = fold_adapters(load(options.source), options.lora_alpha)
    try:
        tensors = rename_first_release(tensors, options.heads)
        config = first_release_config(tensors, options.heads, options.decoder_heads)
    except KeyError as missing:
        raise SystemExit(f"{options.source}: not mPLUG-Owl's first release: it has no {missing}") from missing
    save(tensors, output / "model.safetensors")
    (output / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def convert_folder(options: argparse.Namespace, output: Path) -> None:
    source: Path = options.source
    shards = sorted(source.glob("pytorch_model*.bin"))
    extras = [source / name for name in ADAPTER_PICKLES if (source / name).exists()]
    if not shards and not extras:
        raise SystemExit(f"{source}: there is no pytorch_model*.bin, {' or '.join(ADAPTER_PICKLES)}")
    for path in source.iterdir():
        if path.is_file() and path.suffix not in (".bin", ".pt", ".pth") and ".bin." not in path.name:
            shutil.copyfile(path, output / path.name)
    for path in extras:
        save(load(path), output / f"{path.stem}.safetensors")
    if not shards:
        return
    tensors = {name: tensor for path in shards for name, tensor in load(path).items()}
    tensors = fold_adapters(tensors, options.lora_alpha)
    save(tensors, output / "model.safetensors")
    if ABSTRACTOR_MLP in tensors:  # the published configuration may state another width than the weights have
        config = json.loads((output / "config.json").read_text())
        config.setdefault("visual_abstractor_config", {})["intermediate_size"] = len(tensors[ABSTRACTOR_MLP])
        (output / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", type=Path, metavar="SOURCE")
    parser.add_argument("output", type=Path, metavar="OUTPUT", help="a folder that does not exist yet")
    parser.add_argument(
        "--tokenizer", type=Path, help="a tokenizer.model to add; the first release needs LLaMA's"
    )
    parser.add_argument("--lora_alpha", type=float, default=32, help="of adapters inside a whole model (32)")
    parser.add_argument(
        "--heads", type=int, default=8, help="of the first release's tower and abstractor (8)"
    )
    parser.add_argument("--decoder_heads", type=int, default=32, help="of the first release's decoder (32)")
    options = parser.parse_args()
    for path in (options.source, options.tokenizer):
        if path and not path.exists():
            raise SystemExit(f"{path}: no such file or folder")
    if options.output.exists():
        raise SystemExit(f"{options.output}: exists already")
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(suffix=".partial", dir=options.output.parent) as partial:
        folder = Path(partial) / "model"
        folder.mkdir()
        (convert_folder if options.source.is_dir() else convert_first_release)(options, folder)
        if options.tokenizer:
            shutil.copyfile(options.tokenizer, folder / "tokenizer.model")
        os.rename(folder, options.output)
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    main()
