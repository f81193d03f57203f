"""Tunes the published SmolVLM-256M in float32 and with --fp8, and compares the two. Prints lines of JSON.

A picture shows the first half of a paragraph of Python's language reference, and the answer is all of it. So
the tower has to read and the decoder has to guess, and the loss cannot approach zero. Every saved model is
evaluated without --fp8, on paragraphs that no run has seen. The cosines compare the first step's gradients.
The last lines give each row's mean change over the seeds, with its standard error.

Models are saved with --save_precision fp32, since most of these updates are too small for the published bf16.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from command import new_parser
from fp8_scales import MODEL, cosines, mean_and_error
from PIL import Image, ImageDraw, ImageFont
from safetensors.torch import load_file, save_file

SIDE = 512
QUESTION = "<image>Copy this text, and finish the paragraph."
STEPS = 24
ONE_TILE = ["--do_image_splitting", "false", "--longest_edge", str(SIDE)]
TUNING = f"--max_steps {STEPS} --learning_rate 3e-5 --warmup_steps 2"
SAVING = ["--save_strategy", "no", "--save_precision", "fp32"]
ROWS = {
    "all": [],
    "slow-tower": ["--vision_lr", "6e-6"],  # the two rates of scripts/recipes/qwen-vl-cls.sh
    "frozen-tower": ["--freeze_vision_tower"],
}


def paragraphs() -> list[str]:
    """In a fixed random order. The reference repeats itself, so no two of them start alike."""
    every = (" ".join(lines.split()) for _, text in sorted(topics.items()) for lines in text.split("\n\n"))
    prose = {text[:40]: text for text in every if re.fullmatch(r"[A-Z][^|>=]{200,450}\.", text)}
    return random.Random(0).sample(list(prose.values()), len(prose))


def write_set(path: Path, texts: list[str]) -> None:
    with open(path, "w") as records:
        for number, text in enumerate(texts):
            words, name = text.split(), f"{path.stem}-{number}.png"
            shown = textwrap.fill(" ".join(words[: len(words) // 2]), 32)
            page = Image.new("RGB", (SIDE, SIDE), "ivory")
            ImageDraw.Draw(page).text((24, 24), shown, "black", ImageFont.load_default(28), spacing=14)
            page.save(path.parent / name)
            messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": text}]
            print(json.dumps({"messages": messages, "images": [name]}), file=records)


def write_data(folder: Path, batch: int, held_out: int) -> None:
    texts = paragraphs()
    if held_out + STEPS * batch > len(texts):
        raise SystemExit(f"there are only {len(texts)} paragraphs, for {STEPS} batches and those held out")
    write_set(folder / "held-out.jsonl", texts[:held_out])
    write_set(folder / "train.jsonl", texts[held_out:][: STEPS * batch])


def run(options: argparse.Namespace, *words: object) -> str:
    command = [options.programs / "vltune-train", *words, *ONE_TILE, "--threads", options.threads]
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def held_out_loss(options: argparse.Namespace, folder: Path, model: object) -> float:
    said = run(options, "eval", "--model_name_or_path", model, "--data_path", folder / "held-out.jsonl")
    return float(json.loads(said)["eval_loss"])


def round_to_bf16(model: Path) -> None:
    path = model / "model.safetensors"
    save_file({name: tensor.bfloat16() for name, tensor in load_file(path).items()}, path)


def tune(
    options: argparse.Namespace, folder: Path, *flags: object
) -> tuple[dict[str, float], dict[str, Any]]:
    """The saved model's held-out losses, and the first step's gradients."""
    with tempfile.TemporaryDirectory(dir=folder) as output:
        dump = Path(output, "gradients.safetensors")
        files = ["--data_path", folder / "train.jsonl", "--output_dir", output, "--dump_gradients", dump]
        run(options, "--model_name_or_path", MODEL, *files, *TUNING.split(), *SAVING, *flags)
        losses = {"trained": held_out_loss(options, folder, output)}
        if options.rounded:
            round_to_bf16(Path(output))
            losses["rounded"] = held_out_loss(options, folder, output)
        return losses, load_file(dump)


def compare(options: argparse.Namespace, folder: Path, row: str, seed: int) -> dict[str, Any]:
    flags = ["--seed", seed, "--per_device_train_batch_size", options.batch, *ROWS[row]]
    exact_losses, exact = tune(options, folder, *flags)
    print(f"{row}, seed {seed}: {exact_losses} in float32", file=sys.stderr)
    losses, gradients = tune(options, folder, *flags, "--fp8")
    return {
        "row": row,
        "seed": seed,
        "float32": exact_losses,
        "fp8": losses,
        "percent more": {kind: 100 * (loss / exact_losses[kind] - 1) for kind, loss in losses.items()},
        "cosines": dict(zip(("overall", "median", "worst"), cosines(gradients, exact), strict=True)),
    }


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--batch", type=int, default=8, help="records in a step")
    parser.add_argument("--held_out", type=int, default=96, help="records")
    parser.add_argument(
        "--rounded", action="store_true", help="also evaluate each model in bf16, as it is saved by default"
    )
    parser.add_argument("--programs", type=Path, default=Path("build/bin"))
    parser.add_argument("--threads", type=int, default=0)
    options = parser.parse_args()
    changes: dict[str, list[float]] = {row: [] for row in options.rows}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_data(folder, options.batch, options.held_out)
        print(json.dumps({"untuned": held_out_loss(options, folder, MODEL)}), flush=True)
        for seed in options.seeds:
            for row in options.rows:
                result = compare(options, folder, row, seed)
                changes[row].append(result["percent more"]["trained"])
                print(json.dumps(result), flush=True)
    if len(options.seeds) > 1:
        for row, values in changes.items():
            print(json.dumps({"row": row, "mean percent more": mean_and_error(tuple(values))}))


if __name__ == "__main__":
    main()
