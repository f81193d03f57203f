"""Runs the built programs as a user would. VLTUNE_BUILD names another build than build/."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("VLTUNE_BUILD", ROOT / "build")).resolve()
PREP = BUILD / "bin/vltune-prep"
TRAIN = BUILD / "bin/vltune-train"

needs_gpu = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="no GPU")


def command(program, *words, **flags):
    """The command line: `max_steps=3` becomes `--max_steps 3`, a list gives several values, None none."""
    line = [str(program), *map(str, words)]
    for name, value in flags.items():
        if value is not None:
            line += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return line


def run(program, *words, status=0, env=None, cwd=None, **flags):
    """Runs to the end, and insists on the exit status."""
    line = command(program, *words, **flags)
    environment = {**os.environ, **(env or {})}
    done = subprocess.run(line, capture_output=True, text=True, errors="replace", env=environment, cwd=cwd)
    assert done.returncode == status, f"{' '.join(line)}\nexit {done.returncode}\n{done.stdout}{done.stderr}"
    return done


def prep(*words, **flags):
    return run(PREP, *words, **flags)


def train(*words, **flags):
    return run(TRAIN, *words, **{"device": "cpu", **flags})


def tool(name):
    """A program built from tests/tools/NAME.c."""
    return BUILD / "tests/tools" / name


def preloading(name, folder):
    """The environment in which tests/support/NAME.c, built in `folder`, goes before the C library."""
    library = folder / f"{name}.so"
    run("cc", "-D_GNU_SOURCE", "-shared", "-fPIC", ROOT / f"tests/support/{name}.c", "-o", library)
    sanitizer = os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0"
    return {"LD_PRELOAD": str(library), "ASAN_OPTIONS": sanitizer}
