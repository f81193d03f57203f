"""The command line that the GPU benchmarks share: rows by name, then `--` and flags for vltune-train."""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any


def new_parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def print_rows(
    parser: argparse.ArgumentParser, rows: Sequence[str], measure: Callable[[argparse.Namespace, str], Any]
) -> None:
    """Prints a line of JSON for each row that the command line asks for."""
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(rows)}; by default all")
    parser.add_argument("--programs", type=Path, default=Path("build/bin"))
    parser.add_argument(
        "--folder", type=Path, help="keeps the random models and pictures there for the next run"
    )
    words = sys.argv[1:]
    own = words.index("--") if "--" in words else len(words)
    options = parser.parse_args(words[:own])
    options.train_flags = words[own + 1 :]
    if unknown := set(options.rows) - set(rows):
        parser.error(f"unknown row {unknown.pop()}; there are {', '.join(rows)}")

    kept = options.folder
    for name in options.rows or rows:
        with tempfile.TemporaryDirectory() as passing:
            options.folder = kept or Path(passing)
            print(json.dumps(measure(options, name)), flush=True)
