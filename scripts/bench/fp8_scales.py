"""Compares ways to scale FP8 operands on a published model, emulated in PyTorch. Prints a Markdown table.

Each row is one gradient of all weights over the records, which run one at a time, against float32's. Only the
linear layers of the tower's and the decoder's blocks are rounded, as with `--fp8`.
"""

import argparse
import json
import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

Tile = tuple[int, int]  # the rows and the columns that share a scale; the sum runs along a row
ALL = 1 << 30
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@dataclass(frozen=True)
class Scheme:
    activations: Tile
    weights: Tile
    gradient_format: Any = E4M3
    matmuls: tuple[str, ...] = ("output", "input gradient", "weight gradient")  # the others are in bf16
    layers: str = ""  # a pattern for those in FP8


TENSORS, ROWS = Scheme((ALL, ALL), (ALL, ALL), E5M2), Scheme((1, ALL), (1, ALL))
BLOCKS = Scheme((1, 128), (128, 128))
BACKWARD, FEED_FORWARD = ("input gradient", "weight gradient"), r"\.mlp\."
SCHEMES = {
    "bf16": replace(TENSORS, matmuls=()),
    "tensors": TENSORS,
    "rows": ROWS,
    "blocks": BLOCKS,
    "tensors, decoder": replace(TENSORS, layers="text_model"),
    "rows, decoder": replace(ROWS, layers="text_model"),
    "blocks, decoder": replace(BLOCKS, layers="text_model"),
    "rows, feed-forward": replace(ROWS, layers=FEED_FORWARD),
    "tensors, backward": replace(TENSORS, matmuls=BACKWARD),
    "rows, backward": replace(ROWS, matmuls=BACKWARD),
}


def to_fp8(x: Any, tile: Tile, dtype: Any) -> Any:
    """Each tile's largest magnitude lands on the format's largest value."""
    rows, columns = (min(side, size) for side, size in zip(tile, x.shape, strict=True))
    padded = torch.nn.functional.pad(x, (0, -x.shape[1] % columns, 0, -x.shape[0] % rows))
    tiles = padded.reshape(-1, rows, padded.shape[1] // columns, columns)
    most = torch.finfo(dtype).max
    scales = tiles.abs().amax((1, 3), keepdim=True).clamp(min=1e-30) / most
    rounded = (tiles / scales).clamp(-most, most).to(dtype).float() * scales
    return rounded.view_as(padded)[: x.shape[0], : x.shape[1]]


def multiply(scheme: Scheme, matmul: str, a: Any, b: Any) -> Any:
    """a times b transposed."""
    if matmul not in scheme.matmuls:
        return a.bfloat16().float() @ b.bfloat16().float().T
    a = to_fp8(a, scheme.activations, E4M3 if matmul == "output" else scheme.gradient_format)
    return a @ to_fp8(b, scheme.activations if matmul == "weight gradient" else scheme.weights, E4M3).T


class Matmul(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: Any, weight: Any, scheme: Scheme) -> Any:
        context.save_for_backward(x, weight)
        context.scheme = scheme
        return multiply(scheme, "output", x, weight)

    @staticmethod
    def backward(context: Any, dy: Any) -> tuple[Any, Any, None]:
        x, weight = context.saved_tensors
        dx = multiply(context.scheme, "input gradient", dy, weight.T)
        return dx, multiply(context.scheme, "weight gradient", dy.T, x.T), None


def linear(layer: Any, scheme: Scheme, x: Any) -> Any:
    y = Matmul.apply(x.flatten(0, -2), layer.weight, scheme).unflatten(0, x.shape[:-1])
    return y if layer.bias is None else y + layer.bias


def apply_scheme(model: Any, scheme: Scheme) -> None:
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and ".layers." in name:
            own = scheme if re.search(scheme.layers, name) else SCHEMES["bf16"]
            layer.forward = partial(linear, layer, own)


def read_samples(processor: Any, path: Path, count: int) -> list[Any]:
    """Records of one picture, a question and an answer, with the picture as one tile."""
    samples = []
    for record in map(json.loads, path.read_text().splitlines()[:count]):
        question, answer = (turn["content"].replace("<image>", "") for turn in record["messages"])
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
        image = Image.open(path.parent / record["images"][0])
        asked, whole = (
            processor(text=text, images=[image], do_image_splitting=False, return_tensors="pt")
            for text in (prompt, f"{prompt} {answer}<end_of_utterance>")
        )
        whole["labels"] = whole["input_ids"].clone()
        whole["labels"][:, : asked["input_ids"].shape[1]] = -100
        samples.append(whole)
    return samples


def step(model: Any, samples: list[Any]) -> tuple[float, dict[str, Any]]:
    """The mean loss, and the gradients. Those of the keys' biases are zero but for rounding, and left out."""
    model.zero_grad()
    total = 0.0
    for sample in samples:
        loss = model(**sample, use_cache=False).loss
        loss.backward()
        total += loss.item()
    named = model.named_parameters()
    return total / len(samples), {name: x.grad for name, x in named if not name.endswith("k_proj.bias")}


def cosines(gradients: dict[str, Any], exact: dict[str, Any]) -> list[float]:
    """Over all tensors as one, and then the median and the least of the single tensors'."""
    pairs = ((gradients[name].double().flatten(), x.double().flatten()) for name, x in exact.items())
    sums = torch.stack([torch.stack([a @ b, a @ a, b @ b]) for a, b in pairs])
    overall, each = (x[..., 0] / (x[..., 1] * x[..., 2]).sqrt() for x in (sums.sum(0), sums))
    return [overall.item(), each.median().item(), each.min().item()]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="JSON lines, as `make example-data` writes")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--records", type=int, default=4)
    parser.add_argument("--only", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    options = parser.parse_args()

    model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32)
    samples = read_samples(AutoProcessor.from_pretrained(options.model), options.data, options.records)
    exact_loss, exact = step(model, samples)
    print(
        "| Scales, and what is in FP8 | Change of the loss | Cosine | Median | Worst |\n" + "|---" * 5 + "|"
    )
    for name in options.only:
        apply_scheme(model, SCHEMES[name])
        loss, gradients = step(model, samples)
        cells = [name, f"{loss / exact_loss - 1:+.1%}", *(f"{x:.3f}" for x in cosines(gradients, exact))]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
