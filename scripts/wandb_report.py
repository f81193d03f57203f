#!/usr/bin/env python3
"""Sends a run's metrics.jsonl to Weights & Biases. The client's variables, such as WANDB_PROJECT, apply."""

import argparse
import json
import os
import select
import signal
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def input_ended(wait_seconds: float) -> bool:
    return bool(select.select([sys.stdin], [], [], wait_seconds)[0]) and not os.read(sys.stdin.fileno(), 4096)


def entries(path: Path, follow: bool) -> Iterator[dict[str, Any]]:
    with open(path, "rb") as lines:
        pending = b""
        while True:
            is_last_read = not follow or input_ended(wait_seconds=1)
            *whole, pending = (pending + lines.read()).split(b"\n")
            yield from map(json.loads, whole)
            if is_last_read:
                return


def run_id(folder: Path) -> str:
    """Kept in the folder, so that a resumed training continues its run."""
    path = folder / "wandb_run_id"
    if not path.exists():
        path.write_text(os.environ.get("WANDB_RUN_ID", uuid.uuid4().hex[:12]))
    return path.read_text().strip()


def tagged(entry: dict[str, Any]) -> dict[str, Any]:
    """With transformers' names: train/loss, eval/loss, train/global_step."""
    names = {"step": "train/global_step"} | {
        key: "eval/" + key[5:] for key in entry if key.startswith("eval_")
    }
    return {names.get(key, "train/" + key): value for key, value in entry.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the run's --output_dir")
    parser.add_argument("--name", help="the run's name")
    parser.add_argument("--follow", action="store_true", help="keep sending until standard input ends")
    options = parser.parse_args()
    try:
        import wandb
    except ImportError:
        raise SystemExit(
            f"warning: nothing goes to wandb: {sys.executable} lacks it; pip install wandb"
        ) from None

    if options.follow:  # these make the trainer save and log once more
        for kind in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
            signal.signal(kind, signal.SIG_IGN)
    with wandb.init(
        id=run_id(options.folder), resume="allow", name=options.name or None, dir=options.folder
    ) as run:
        run.define_metric("*", step_metric="train/global_step")
        sent = run.step  # lines that an earlier process sent
        for number, entry in enumerate(entries(options.folder / "metrics.jsonl", options.follow)):
            if number >= sent:
                run.log(tagged(entry), step=number, commit=True)


if __name__ == "__main__":
    main()
