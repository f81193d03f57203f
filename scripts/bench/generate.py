"""Times `vltune-train predict` from image files, and transformers beside it. Prints JSON for each row.

Flags after `--` go to vltune-train, as in `generate.py 2b -- --profile`.
"""

import argparse
import json
import random
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from command import new_parser, print_rows
from samples import write_samples
from workloads import Shape

from train import run

PROMPT_TOKENS, ANSWER_TOKENS = 288, 8
SAMPLE = Shape(448, 224, labelled=ANSWER_TOKENS, tokens=PROMPT_TOKENS + ANSWER_TOKENS)
BYTES_PER_SECOND = 3e12  # what an H100 reads of its memory


@dataclass(frozen=True)
class Row:
    preset: str
    lengths: tuple[int, ...]  # of the answers
    sequences: int = 256
    bits: int = 16
    has_peer: bool = False


EQUAL = (256,) * 256
MIXED = tuple(round(8 * 128 ** random.Random(seed).random()) for seed in range(1024))
ROWS = {
    "2b": Row("qwen2-vl-2b", EQUAL, has_peer=True),
    "2b-one": Row("qwen2-vl-2b", EQUAL[:8], sequences=1),
    "2b-mixed": Row("qwen2-vl-2b", MIXED),
    "7b": Row("qwen2-vl-7b", EQUAL),
    "7b-one": Row("qwen2-vl-7b", EQUAL[:2], sequences=1),
    "7b-4bit": Row("qwen2-vl-7b", EQUAL, bits=4),
    "7b-4bit-one": Row("qwen2-vl-7b", EQUAL[:2], sequences=1, bits=4),
}


def least_seconds(model: Path, row: Row) -> float:
    """The time to read the weights at each step, and each sequence's keys and values."""
    config = json.loads((model / "config.json").read_text())
    text = config.get("text_config", config)
    width, layers = text["hidden_size"], text["num_hidden_layers"]
    keys = width // text["num_attention_heads"] * text["num_key_value_heads"]
    blocks = layers * width * (2 * width + 2 * keys + 3 * text["intermediate_size"])
    weights = blocks * row.bits / 8 + 2 * width * text["vocab_size"]
    steps = max(sum(row.lengths) / row.sequences, *row.lengths)
    cached = sum(length * (PROMPT_TOKENS + length / 2) for length in row.lengths)
    return float(steps * weights + cached * layers * 4 * keys) / BYTES_PER_SECOND


def prepare(options: argparse.Namespace, name: str) -> tuple[Path, Path]:
    row = ROWS[name]
    model, folder = options.folder / row.preset, options.folder / f"prompts-{len(row.lengths)}"
    if not model.exists():
        run(options.programs / "vltune-train", "init", "--preset", row.preset, "--output_dir", model)
    if not folder.exists():
        write_samples(options.programs / "vltune-prep", model, (SAMPLE,), len(row.lengths), 1, folder)
    records = map(json.loads, (folder / "train.jsonl").read_text().splitlines())
    limited = [record | {"max_new_tokens": n} for record, n in zip(records, row.lengths, strict=True)]
    (folder / "limited.jsonl").write_text("".join(json.dumps(record) + "\n" for record in limited))
    return model, folder / "limited.jsonl"


def measure(options: argparse.Namespace, name: str) -> dict[str, Any]:
    row = ROWS[name]
    model, data = prepare(options, name)
    flags = {
        "model_name_or_path": model,
        "data_path": data,
        "max_new_tokens": max(row.lengths),
        "max_num_seqs": row.sequences,
        "bits": row.bits,
    }
    words = [
        options.programs / "vltune-train",
        "predict",
        *(f"--{key}={value}" for key, value in flags.items()),
    ]
    done = subprocess.run([*words, *options.train_flags], capture_output=True, text=True)
    sys.stderr.write(done.stderr)
    found = re.search(r"Generated (\d+) tokens? in ([\d.]+) s", done.stderr)
    if done.returncode or not found:
        raise SystemExit(f"vltune-train ended with status {done.returncode}")
    tokens, seconds = int(found[1]), float(found[2])
    figures: dict[str, Any] = {
        "row": name,
        "new_tokens": tokens,
        "new_tokens_per_second": round(tokens / seconds),
        "share_of_memory_limit": round(least_seconds(model, row) / seconds * tokens / sum(row.lengths), 2),
    }
    if row.has_peer and options.peer:
        shape = [
            f"--prompts={len(row.lengths)}",
            f"--prompt_tokens={PROMPT_TOKENS}",
            f"--new_tokens={row.lengths[0]}",
        ]
        script = Path(__file__).with_name("peer_generate.py")
        peer = json.loads(
            run(sys.executable, script, model, data.with_name("dumps") / "0.safetensors", *shape)
        )
        figures["transformers"] = peer | {"ratio": round(tokens / seconds / peer["new_tokens_per_second"], 2)}
    return figures


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--peer", action=argparse.BooleanOptionalAction, default=True)
    print_rows(parser, list(ROWS), measure)


if __name__ == "__main__":
    main()
