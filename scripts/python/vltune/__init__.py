"""Fine-tunes vision-language models. Keyword arguments are the programs' flags.

    vltune.train(model_name_or_path="Qwen/Qwen2-VL-2B-Instruct", data_path="train.jsonl", output_dir="out")

`Batches` needs PyTorch, and `Trainer` transformers too. They are imported when they are first named.
"""

import importlib
from typing import TYPE_CHECKING, Any

from vltune._errors import Error, Stopped, UsageError
from vltune._runs import evaluate, predict, train

if TYPE_CHECKING:
    from vltune._batches import Batches as Batches
    from vltune._trainer import Trainer as Trainer

__all__ = ["Error", "Stopped", "UsageError", "evaluate", "predict", "train"]


def __getattr__(name: str) -> Any:
    if name not in ("Batches", "Trainer"):
        raise AttributeError(f"module 'vltune' has no attribute {name!r}")
    return getattr(importlib.import_module(f"vltune._{name.lower()}"), name)
