"""Compares ways to scale FP8 operands, and choices of matmuls to keep in bf16, on a published model.

A batch's gradient is emulated in PyTorch, a record at a time, and set against float32's. The Markdown table
has the means over the batches, with their standard errors. Only the blocks' linear layers are rounded.
"""

import json
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from command import new_parser
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

Tile = tuple[int, int]  # the rows and the columns that share a scale; the sum runs along a row
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ALL = 1 << 30
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
KINDS = {"qkv": "[qkv]_proj", "out": "(o|out)_proj", "up": "gate_proj|up_proj|fc1", "down": "down_proj|fc2"}


@dataclass(frozen=True)
class Scales:
    activations: Tile
    weights: Tile
    gradient_format: Any = E4M3


SCALES = {
    "tensors": Scales((ALL, ALL), (ALL, ALL), E5M2),
    "rows": Scales((1, ALL), (1, ALL)),
    "blocks": Scales((1, 128), (128, 128)),
}
# Patterns for the matmuls that stay in bf16. One is described as "forward frozen tower first qkv", or as
# "backward trained decoder inner down".
SPARED = {
    "nothing": "^$",
    "all": "",
    "forward": "forward",
    "qkv": "decoder.*qkv",
    "rule": "decoder.*qkv|forward.*(first|decoder last|decoder.*out|trained tower)",  # that of --fp8
}
ROWS = ["tensors:all", "tensors:forward", "tensors:qkv"]
ROWS += [f"{scales}:{spared}" for spared in ("nothing", "rule") for scales in SCALES]


def to_fp8(x: Any, tile: Tile, dtype: Any) -> Any:
    """Each tile's largest magnitude lands on the format's largest value."""
    rows, columns = (min(side, size) for side, size in zip(tile, x.shape, strict=True))
    padded = torch.nn.functional.pad(x, (0, -x.shape[1] % columns, 0, -x.shape[0] % rows)).contiguous()
    tiles = padded.reshape(-1, rows, padded.shape[1] // columns, columns)
    most = torch.finfo(dtype).max
    scales = tiles.abs().amax((1, 3), keepdim=True).clamp(min=1e-30) / most
    codes = (tiles / scales).clamp_(-most, most).to(dtype).view(torch.uint8)
    values = torch.arange(256, dtype=torch.uint8).view(dtype).float()  # faster than converting each code
    rounded = values.index_select(0, codes.flatten().int()).view_as(tiles).mul_(scales)
    return rounded.view_as(padded)[: x.shape[0], : x.shape[1]]


def multiply(scales: Scales | None, matmul: str, a: Any, b: Any) -> Any:
    """a times b transposed, with a result in bf16."""
    if scales:
        a = to_fp8(a, scales.activations, E4M3 if matmul == "output" else scales.gradient_format)
        b = to_fp8(b, scales.activations if matmul == "weight gradient" else scales.weights, E4M3)
    return (a.bfloat16().float() @ b.bfloat16().float().T).bfloat16().float()


class Matmul(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, x: Any, weight: Any, forward: Scales | None, backward: Scales | None) -> Any:
        context.save_for_backward(x, weight)
        context.scales = backward
        return multiply(forward, "output", x, weight)

    @staticmethod
    def backward(context: Any, dy: Any) -> tuple[Any, Any, None, None]:
        x, weight = context.saved_tensors
        dx = multiply(context.scales, "input gradient", dy, weight.T)
        return dx, multiply(context.scales, "weight gradient", dy.T, x.T), None, None


def linear(layer: Any, forward: Scales | None, backward: Scales | None, x: Any) -> Any:
    y = Matmul.apply(x.flatten(0, -2), layer.weight, forward, backward).unflatten(0, x.shape[:-1])
    return y if layer.bias is None else y + layer.bias


def described_layers(model: Any) -> Iterator[tuple[str, Any]]:
    stacks = {"tower": model.model.vision_model.encoder.layers, "decoder": model.model.text_model.layers}
    for stack, blocks in stacks.items():
        for number, block in enumerate(blocks):
            place = {0: "first", len(blocks) - 1: "last"}.get(number, "inner")
            for name, layer in block.named_modules():
                if isinstance(layer, torch.nn.Linear):
                    kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))
                    yield (
                        f"{'trained' if layer.weight.requires_grad else 'frozen'} {stack} {place} {kind}",
                        layer,
                    )


def apply_row(model: Any, row: str) -> None:
    scales, spared = row.split(":")
    for description, layer in described_layers(model):
        forward, backward = (
            None if re.search(SPARED.get(spared, spared), f"{direction} {description}") else SCALES[scales]
            for direction in ("forward", "backward")
        )
        layer.forward = partial(linear, layer, forward, backward)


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
    """The mean loss, and the gradients."""
    model.zero_grad()
    total = 0.0
    for sample in samples:
        loss = model(**sample, use_cache=False).loss
        loss.backward()
        total += loss.item()
    return total / len(samples), {name: x.grad for name, x in model.named_parameters() if x.requires_grad}


def cosines(gradients: dict[str, Any], exact: dict[str, Any]) -> list[float]:
    """Over all tensors as one, and then the median and the least of the single tensors'. The gradients of the
    keys' biases are zero but for rounding, and left out."""
    names = [name for name in exact if not name.endswith("k_proj.bias")]
    pairs = ((gradients[name].double().flatten(), exact[name].double().flatten()) for name in names)
    sums = torch.stack([torch.stack([a @ b, a @ a, b @ b]) for a, b in pairs])
    overall, each = (x[..., 0] / (x[..., 1] * x[..., 2]).sqrt() for x in (sums.sum(0), sums))
    return [overall.item(), each.median().item(), each.min().item()]


def compare(model: Any, samples: list[Any], rows: list[str]) -> list[list[float]]:
    """For each row, the relative change of the loss and the cosines."""
    for _, layer in described_layers(model):
        vars(layer).pop("forward", None)
    exact_loss, exact = step(model, samples)
    figures = []
    for row in rows:
        apply_row(model, row)
        loss, gradients = step(model, samples)
        figures.append([loss / exact_loss - 1, *cosines(gradients, exact)])
    return figures


def mean_and_error(values: tuple[float, ...]) -> str:
    return f"{statistics.mean(values):.3f} ± {statistics.stdev(values) / len(values) ** 0.5:.3f}"


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("data", type=Path, help="JSON lines, as `make example-data` writes")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--records", type=int, default=4, help="in a batch")
    parser.add_argument("--batches", type=int, default=8, help="at least 2")
    parser.add_argument("--freeze_vision_tower", action="store_true")
    parser.add_argument(
        "--rows",
        nargs="+",
        default=ROWS,
        help="each is SCALES:SPARED, and SPARED may be a pattern of its own",
    )
    options = parser.parse_args()

    model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32)
    model.model.vision_model.requires_grad_(not options.freeze_vision_tower)
    size = options.records
    samples = read_samples(AutoProcessor.from_pretrained(options.model), options.data, options.batches * size)
    batches = [compare(model, samples[at : at + size], options.rows) for at in range(0, len(samples), size)]
    print("| Scales, and what stays in bf16 | Change of the loss | Cosine | Median | Worst |")
    print("|---" * 5 + "|")
    for row, figures in zip(options.rows, zip(*batches, strict=True), strict=True):
        print(f"| {' | '.join([row, *map(mean_and_error, zip(*figures, strict=True))])} |")


if __name__ == "__main__":
    main()
