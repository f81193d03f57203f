"""The Python package over the build's programs, laid out as in the wheel."""

import functools
import importlib
import shutil
import sys
import tempfile
from pathlib import Path

from support.programs import BUILD, ROOT


@functools.cache
def _scratch():
    scratch = tempfile.TemporaryDirectory(prefix="vltune-package-")
    package = shutil.copytree(ROOT / "scripts/python/vltune", Path(scratch.name, "vltune"))
    for name in ("bin", "lib"):
        (package / name).symlink_to(BUILD / name)
    sys.path.insert(0, scratch.name)
    return scratch


def python_path():
    """For the environment of another Python."""
    return {"PYTHONPATH": _scratch().name}


def package():
    _scratch()
    return importlib.import_module("vltune")
