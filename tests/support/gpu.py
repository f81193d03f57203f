"""Settings of the tests in tests/gpu.

Models at the published widths have three layers in each stack, or two of experts;
VLTUNE_FULL_DEPTH=1 gives them all. VLTUNE_REHEARSE=1 runs the same steps on the CPU with the tiny presets.
"""

import os

import pytest

from support.programs import needs_gpu

REHEARSING = bool(os.environ.get("VLTUNE_REHEARSE"))
DEVICE = "cpu" if REHEARSING else "cuda"
# Each with the family whose tiny preset stands in for it.
PRESETS = {
    "qwen2-vl-2b": "qwen2-vl",
    "qwen2.5-vl-3b": "qwen2.5-vl",
    "qwen2-vl-7b": "qwen2-vl",
    "qwen3-vl-2b": "qwen3-vl",
    "mplug-owl-7b": "mplug-owl",
    "smolvlm-256m": "smolvlm",
    "qwen3.5-2b": "qwen3.5",
    "qwen3.5-4b": "qwen3.5",
    "qwen3-vl-30b-a3b": "qwen3-vl-moe",
    "qwen3.5-35b-a3b": "qwen3.5-moe",
}


def depth_of(preset):
    if os.environ.get("VLTUNE_FULL_DEPTH"):
        return {}
    return dict(decoder_layers=2 if PRESETS[preset].endswith("moe") else 3, tower_layers=3)


MARKS = [pytest.mark.gpu, *([] if REHEARSING else [needs_gpu])]
