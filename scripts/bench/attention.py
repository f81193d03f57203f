"""Times vltune's attention, and cuDNN's beside it. Prints a line of JSON for each shape.

Rates are TFLOP/s, forward and backward. The backward pass counts as 2.5 forward ones, and a causal mask
halves both. The two sides take turns, so that they meet the same clock and heat.
"""

import argparse
import json
import re
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention


@dataclass(frozen=True)
class Shape:
    spans: int
    rows: int
    heads: int
    key_heads: int
    head_size: int
    causal: bool


# By the names of the harness's cases.
SHAPES = {
    "attention/tower 8 x 4784": Shape(8, 4784, 16, 16, 80, False),
    "attention/decoder 8 x 1536": Shape(8, 1536, 12, 2, 128, True),
    "attention/decoder 16384": Shape(1, 16384, 28, 4, 128, True),
    "attention/windows 598 x 64": Shape(598, 64, 16, 16, 80, False),
}
WARM_UP_CALLS = 64
Rates = tuple[float, float]


def time_vltune(harness: Path, name: str, seconds: float) -> Rates:
    line = [str(harness), f"--time={seconds}", name]
    report = subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout
    rates = dict(re.findall(rf"^{name} +(forward|backward) +\S+ ms +(\S+) TFLOP/s", report, re.MULTILINE))
    return float(rates["forward"]), float(rates["backward"])


def seconds_each(call: Callable[[], object], seconds: float) -> float:
    """As the harness does it: single calls warm up, and tell how many last that long."""
    call()
    torch.cuda.synchronize()
    began, calls = time.perf_counter(), 0
    while calls < WARM_UP_CALLS and time.perf_counter() - began < 2 * seconds:
        call()
        torch.cuda.synchronize()
        calls += 1
    count = 1 + int(seconds * calls / (time.perf_counter() - began))
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / count


def time_cudnn(shape: Shape, seconds: float) -> Rates:
    def random(heads: int) -> torch.Tensor:
        size = (shape.spans, shape.rows, heads, shape.head_size)
        return torch.randn(size, device="cuda", dtype=torch.bfloat16).transpose(1, 2).requires_grad_()

    query, key, value = inputs = [random(n) for n in (shape.heads, shape.key_heads, shape.key_heads)]
    gradient = random(shape.heads).detach()

    def forward() -> torch.Tensor:
        return scaled_dot_product_attention(query, key, value, is_causal=shape.causal, enable_gqa=True)

    flops = (2 if shape.causal else 4) * shape.spans * shape.rows**2 * shape.heads * shape.head_size
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = forward()
        there = seconds_each(forward, seconds)
        back = seconds_each(lambda: torch.autograd.grad(out, inputs, gradient, retain_graph=True), seconds)
    return flops / there / 1e12, 2.5 * flops / back / 1e12


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--harness", type=Path, default=Path("build/tests/kernels/harness"))
    parser.add_argument("--seconds", type=float, default=0.1, help="of one timing")
    parser.add_argument("--turns", type=int, default=3, help="timings of each side; the median counts")
    options = parser.parse_args()

    for name, shape in SHAPES.items():
        turns = [
            (time_vltune(options.harness, name, options.seconds), time_cudnn(shape, options.seconds))
            for _ in range(options.turns)
        ]
        ours, theirs = (
            [round(statistics.median(turn[side][way] for turn in turns)) for way in (0, 1)] for side in (0, 1)
        )
        figures = {"shape": name, "gpu": torch.cuda.get_device_name(), "vltune": ours, "cudnn": theirs}
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
