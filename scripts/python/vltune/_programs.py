"""Where the package's programs are, and what they are started with."""

import importlib.util
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

PROGRAMS = Path(__file__).parent / "bin"
FEED_LIBRARY = Path(__file__).parent / "lib/vltune/libvltune-feed.so"


def environment() -> dict[str, str]:
    """NVIDIA's wheels go after the user's own libraries. This Python goes first, for vltune-wandb."""
    nvidia = importlib.util.find_spec("nvidia")
    roots = (nvidia and nvidia.submodule_search_locations) or []
    libraries = [path for root in roots for path in Path(root).glob("*/lib/*.so.*")]
    folders = {str(path.parent) for path in libraries if path.name.startswith(("libcublasLt.", "libnccl."))}
    paths = {
        "LD_LIBRARY_PATH": [os.environ.get("LD_LIBRARY_PATH", ""), *sorted(folders)],
        "PATH": [os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)],
    }
    return os.environ | {name: ":".join(filter(None, parts)) for name, parts in paths.items()}


def arguments(flags: Mapping[str, Any]) -> list[str]:
    """None leaves a flag out, a list gives it several values, and a dict becomes JSON."""
    words = []
    for name, value in flags.items():
        if isinstance(value, Mapping):
            words.append(f"--{name}={json.dumps(dict(value), default=str)}")
        elif isinstance(value, list | tuple) and len(value) > 1:
            words += [f"--{name}", *map(str, value)]
        elif isinstance(value, list | tuple):  # a lone word would be cut at its commas
            words.append(f"--{name}={json.dumps(list(map(str, value)), ensure_ascii=False)}")
        elif value is not None:
            words.append(f"--{name}={value}")
    return words


def become(program: str) -> NoReturn:
    """The program takes this process's place, so launchers and signals reach it directly."""
    os.execve(PROGRAMS / program, [program, *sys.argv[1:]], environment())


def become_train() -> NoReturn:
    become("vltune-train")


def become_prep() -> NoReturn:
    become("vltune-prep")


def become_convert_pickle() -> NoReturn:
    become("vltune-convert-pickle")
