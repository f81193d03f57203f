"""vltune-prep as a PyTorch loader."""

import ctypes
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
from torch.nn.utils.rnn import pad_sequence

from vltune._client import Array, Client
from vltune._errors import UsageError
from vltune._pixels import Normaliser

Batch = dict[str, torch.Tensor]

DTYPES = {b"I64": torch.int64, b"F32": torch.float32, b"U8": torch.uint8}
UNTRAINED = -100


def place_in_job() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def borrow(array: Array) -> torch.Tensor:
    dtype, shape = DTYPES[array.dtype], array.shape[: array.axes]
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(array.values)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


class Batches(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """One pass is an epoch of batches for `model(**batch)`, in the order that vltune-train would take.

    The other keywords are vltune-train's flags for the model, the data, the order and the batch size.
    `rank` and `world_size` default to those of torch.distributed or torchrun, except that every rank gets all
    of the evaluation split. Pixels travel to `device` in 8 bits, and are normalised there.
    """

    def __init__(
        self,
        *,
        split: Literal["train", "eval"] = "train",
        device: str | torch.device = "cpu",
        rank: int | None = None,
        world_size: int | None = None,
        **flags: Any,
    ) -> None:
        if split not in ("train", "eval"):
            raise UsageError(f"split is 'train' or 'eval', not {split!r}")
        own_rank, own_size = place_in_job() if split == "train" else (0, 1)
        self.rank = own_rank if rank is None else rank
        self.world_size = own_size if world_size is None else world_size
        if not 0 <= self.rank < self.world_size:
            raise UsageError(f"there is no rank {self.rank} among {self.world_size}")
        self.device = torch.device(device)
        on_node = max(int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
        self._client = Client(flags, self.rank, self.world_size, on_node, split == "eval")
        self._facts = self._client.facts
        if self._facts["task"] != "sft":
            self.close()
            raise UsageError(f"Batches serves the task sft, not {self._facts['task']}")
        self.batch_size: int = self._facts["batch_size"]
        self.samples: int = self._facts["samples"]
        self._normalise = Normaliser(self._facts["mean"], self._facts["deviation"], self.device)
        self._passes = 0
        self._epoch = self._first = self._sample = 0  # where the next pass begins, and where the last one is

    def __len__(self) -> int:
        """The batches of a whole epoch, which are as many on every rank."""
        return math.ceil(self.samples / (self.batch_size * self.world_size))

    def __iter__(self) -> Iterator[Batch]:
        """From the epoch's start, unless `seek` or `load_state_dict` has just named another place."""
        if torch.utils.data.get_worker_info():
            raise UsageError("Batches has threads of its own; use num_workers=0, and set them with threads=N")
        epoch, first, stride = self._epoch, self._first, self.batch_size * self.world_size
        self._client.seek(epoch, first)
        self._first, self._sample = 0, first
        self._passes += 1
        own_pass = self._passes
        for sample in range(first, self.samples, stride):
            if own_pass != self._passes:
                raise UsageError("Batches serves one loop at a time, and another has begun")
            batch = self._assemble(self._client.next())
            self._sample = sample + stride
            if self._sample >= self.samples:
                self.seek(epoch + 1)
            yield batch

    def seek(self, epoch: int, sample: int = 0) -> None:
        """The next loop begins after so many samples of that epoch, counted over all ranks."""
        self._epoch, self._first, self._sample = epoch, sample, sample

    def set_epoch(self, epoch: int) -> None:
        """Keeps a place within that epoch which was just loaded."""
        if epoch != self._epoch:
            self.seek(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch given out. It is the same on every rank."""
        return {"epoch": self._epoch, "sample": self._sample, "order": self._facts["order"]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The batch size and the number of ranks may have changed."""
        if state["order"] != self._facts["order"]:
            raise UsageError(
                "the state is of other data, other settings or another seed, so samples would be repeated or "
                "missed; to go on all the same, call seek(state['epoch'], state['sample'])"
            )
        self.seek(state["epoch"], state["sample"])

    def collate(self, batches: list[Batch]) -> Batch:
        """The `data_collator` for a Trainer that is not vltune's, in one process."""
        if len(batches) != 1 or self.world_size > 1:
            raise UsageError("use vltune.Trainer, or one process with per_device_train_batch_size=1")
        # accelerate cuts every tensor to the length of the first.
        return dict(sorted(batches[0].items(), key=lambda item: -len(item[1])))

    def close(self) -> None:
        """Ends the vltune-prep child, as dropping the last reference does."""
        self._client.close()

    def __enter__(self) -> "Batches":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _assemble(self, arrays: list[Array]) -> Batch:
        parts: dict[str, list[torch.Tensor]] = defaultdict(list)
        for array in arrays:
            parts[array.name.decode()].append(borrow(array))
        if not arrays:  # all ranks must run as many passes
            parts["input_ids"] = [torch.full((2,), self._facts["padding"])]
            parts["labels"] = [torch.full((2,), UNTRAINED)]
            parts["position_ids"] = [torch.arange(2).expand(3, 2)]

        ids, positions = parts.pop("input_ids"), parts.pop("position_ids")
        kind = torch.float32 if any(part.is_floating_point() for part in positions) else torch.int64
        batch = {
            "input_ids": pad_sequence(ids, True, self._facts["padding"]),
            "attention_mask": pad_sequence([torch.ones_like(part) for part in ids], True),
            "labels": pad_sequence(parts.pop("labels"), True, UNTRAINED),
        }
        if not self._facts["has_frames"]:
            padded = pad_sequence([part.T.to(kind) for part in positions], True)
            batch["position_ids"] = padded.permute(2, 0, 1).contiguous()
        batch = {name: tensor.to(self.device) for name, tensor in batch.items()}
        for name, tensors in parts.items():
            is_pixels = tensors[0].dtype == torch.uint8
            batch[name] = self._normalise(tensors) if is_pixels else torch.cat(tensors).to(self.device)
        if self._facts["has_frames"] and "pixel_values" in batch:
            # Such a model takes the frames of all samples in their order, however they are grouped.
            batch["pixel_values"] = batch["pixel_values"][None]
        return batch
