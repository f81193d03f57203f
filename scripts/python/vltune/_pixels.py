"""From 8-bit pixels to the normalised floats that a model takes."""

import contextlib
import ctypes
import math
import mmap
import weakref
from collections import deque
from collections.abc import Sequence

import torch

CACHED_VALUES = 1 << 17  # so many are converted and then normalised before they leave the CPU's cache


class RecycledMemory:
    """Fresh memory costs a page fault for every 4 KiB, which takes longer than decoding the picture did."""

    def __init__(self) -> None:
        self.unused: deque[mmap.mmap] = deque(maxlen=4)

    def floats(self, count: int) -> torch.Tensor:
        """The memory comes back when the last view of the tensor is gone."""
        block = self.unused.pop() if self.unused else None
        if block is None or len(block) < 4 * count:
            block = mmap.mmap(-1, 8 * count, flags=mmap.MAP_PRIVATE)  # room for a larger batch costs nothing
            with contextlib.suppress(OSError):
                block.madvise(mmap.MADV_HUGEPAGE)
        loan = (ctypes.c_float * count).from_buffer(block)
        weakref.finalize(loan, self.unused.append, block)
        return torch.frombuffer(loan, dtype=torch.float32)


class Normaliser:
    def __init__(self, mean: Sequence[float], deviation: Sequence[float], device: torch.device) -> None:
        self.device, self.memory = device, RecycledMemory()
        self.scale = 1 / (255 * torch.tensor(deviation, dtype=torch.float32, device=device))
        self.shift = -255 * torch.tensor(mean, dtype=torch.float32, device=device) * self.scale

    def __call__(self, parts: list[torch.Tensor]) -> torch.Tensor:
        """Joins them along the first axis, each item of which holds its red, its green and then its blue."""
        shape, on_cpu = parts[0].shape[1:], self.device.type == "cpu"
        width, count = math.prod(shape), sum(part.numel() for part in parts)
        pixels = (
            self.memory.floats(count)
            if on_cpu
            else torch.empty(count, dtype=torch.float32, device=self.device)
        )
        scale, shift = (values.repeat_interleave(width // 3) for values in (self.scale, self.shift))
        rows = max(CACHED_VALUES // width, 1) if on_cpu else count
        pieces = [piece for part in parts for piece in part.view(-1, width).split(rows)]
        places = pixels.view(-1, width).split([len(piece) for piece in pieces])
        for place, piece in zip(places, pieces, strict=True):
            torch.addcmul(shift, place.copy_(piece.to(self.device)), scale, out=place)
        return pixels.view(-1, *shape)
