"""transformers' Trainer for `Batches`, which are already batched and dealt to ranks."""

import math
from collections.abc import Iterator
from typing import Any

import transformers
from torch.utils.data import DataLoader, IterableDataset

from vltune._batches import Batch, Batches
from vltune._errors import UsageError


class FromTrainersStep(IterableDataset):  # type: ignore[misc]
    def __init__(self, trainer: "Trainer") -> None:
        self.trainer, self.batches = trainer, trainer.train_dataset

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Batch]:
        """A resumed Trainer throws away the batches that it has had, so it gets empty ones in their place."""
        args, batches = self.trainer.args, self.batches
        steps = math.ceil(len(batches) / args.gradient_accumulation_steps)
        epoch, step = divmod(self.trainer.state.global_step, steps)
        had = 0 if args.ignore_data_skip else step * args.gradient_accumulation_steps
        yield from [{}] * had
        batches.seek(epoch, had * batches.batch_size * batches.world_size)
        yield from batches


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Its `train_dataset` is a `Batches`, which decides the batch size and the order."""

    def get_train_dataloader(self) -> DataLoader:
        if not isinstance(self.train_dataset, Batches):
            raise UsageError("train_dataset must be a vltune.Batches")
        if self.train_dataset.world_size != self.args.world_size:
            raise UsageError(
                f"the batches are dealt to {self.train_dataset.world_size} ranks, but {self.args.world_size} "
                "run; make them after the TrainingArguments"
            )
        return DataLoader(FromTrainersStep(self), batch_size=None)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        chosen = self.eval_dataset[chosen] if isinstance(chosen, str) else chosen
        if isinstance(chosen, Batches):
            return DataLoader(chosen, batch_size=None)
        return super().get_eval_dataloader(eval_dataset)
