"""Writes a workload's data: a distinct media file for every sample, and text of exactly the stated length."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import load_file
from workloads import Shape

SHORT_QUESTION = 24


def picture(shape: Shape, seed: int) -> Image.Image:
    """Smooth colours under grain, which costs a decoder about what a photo does."""
    draw = np.random.default_rng(seed)
    coarse = Image.fromarray(
        draw.integers(32, 224, (shape.height // 28, shape.width // 28, 3), dtype=np.uint8)
    )
    smooth = np.asarray(coarse.resize((shape.width, shape.height), Image.Resampling.BICUBIC), dtype=np.int16)
    grain = draw.integers(-12, 13, (shape.height, shape.width, 1), dtype=np.int16)
    return Image.fromarray((smooth + grain).clip(0, 255).astype(np.uint8))


def write_medium(folder: Path, shape: Shape, number: int) -> dict[str, object]:
    """A JPEG file, or for a clip one for each frame. Returns the record's part that names them."""
    names = [f"{number}-{frame}.jpg" for frame in range(max(shape.frames, 1))]
    for frame, name in enumerate(names):
        picture(shape, 1000 * number + frame).save(folder / name, quality=90)
    return {"type": "video", "video": names} if shape.frames else {"type": "image", "image": names[0]}


def record(medium: dict[str, object], question: int, answer: int, seed: int) -> str:
    """Every digit is one token in Qwen's and LLaMA's tokenizers."""
    digits = "".join(map(str, np.random.default_rng(seed).integers(0, 10, question + answer)))
    user = {"role": "user", "content": [medium, {"type": "text", "text": digits[:question]}]}
    return json.dumps({"messages": [user, {"role": "assistant", "content": digits[question:]}]}) + "\n"


def dump(prep: Path, model: Path, lines: list[str], folder: Path) -> None:
    """Leaves the records, as transformers takes them, in folder/dumps."""
    shutil.rmtree(folder / "dumps", ignore_errors=True)
    (folder / "dumped.jsonl").write_text("".join(lines))
    flags = [
        "--model_name_or_path",
        model,
        "--data_path",
        folder / "dumped.jsonl",
        "--output_dir",
        folder / "dumps",
    ]
    subprocess.run([prep, "dump", *map(str, flags)], check=True, stderr=subprocess.DEVNULL)


def lengths(folder: Path) -> tuple[int, int]:
    first = load_file(folder / "dumps/0.safetensors")
    return len(first["input_ids"]), int((first["labels"] != -100).sum())


def write_samples(
    prep: Path, model: Path, shapes: tuple[Shape, ...], steps: int, dumped: int, folder: Path
) -> Path:
    """Returns the data file. Its first `dumped` records are dumped too, for the peer."""
    folder.mkdir(parents=True)
    every = shapes * steps
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        media = list(pool.map(lambda number: write_medium(folder, every[number], number), range(len(every))))

    dump(prep, model, [record(media[0], 1, 1, 0)], folder)
    least_tokens, least_labels = lengths(folder)
    lines = []
    for number, shape in enumerate(every):
        answer = shape.labelled - least_labels + 1
        question = shape.tokens - least_tokens - answer + 2 if shape.tokens else SHORT_QUESTION
        lines.append(record(media[number], question, answer, number))

    dump(prep, model, lines[:dumped], folder)
    tokens, labels = lengths(folder)
    if labels != shapes[0].labelled or shapes[0].tokens not in (0, tokens):
        raise SystemExit(f"the samples have {tokens} tokens and {labels} labels, which is not {shapes[0]}")
    (folder / "train.jsonl").write_text("".join(lines))
    return folder / "train.jsonl"
