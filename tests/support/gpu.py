"""Settings of the tests in tests/gpu.

Models at the published widths have three layers in each stack; VLTUNE_FULL_DEPTH=1 gives them all.
VLTUNE_REHEARSE=1 runs the same steps on the CPU with the tiny presets.
"""

import os

import pytest

from support.programs import needs_gpu

REHEARSING = bool(os.environ.get("VLTUNE_REHEARSE"))
DEVICE = "cpu" if REHEARSING else "cuda"
PRESETS = ["qwen2-vl-2b", "qwen2.5-vl-3b", "qwen2-vl-7b", "qwen3-vl-2b", "mplug-owl-7b"]
DEPTH = {} if os.environ.get("VLTUNE_FULL_DEPTH") else dict(decoder_layers=3, tower_layers=3)

MARKS = [pytest.mark.gpu, *([] if REHEARSING else [needs_gpu])]
