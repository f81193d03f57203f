"""The first release's programs, built once from git's history. VLTUNE_RELEASED names a build that exists."""

import fcntl
import os
import subprocess
from pathlib import Path

import pytest

from support.programs import ROOT

COMMIT = "cd3337e"


def git(*words):
    """Skips the test in a copy without the history."""
    try:
        return subprocess.run(["git", *words], cwd=ROOT, capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"git has no commit {COMMIT} here")


def released_programs():
    """The folder that has them."""
    if "VLTUNE_RELEASED" in os.environ:
        return Path(os.environ["VLTUNE_RELEASED"]).resolve() / "bin"
    folder = ROOT / "build" / f"release-{COMMIT}"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "built").exists():
            subprocess.run(["tar", "-x"], input=git("archive", COMMIT), cwd=folder, check=True)
            # The variables of the `make` that runs the tests must not reach this one.
            plain = {
                name: os.environ[name] for name in ("PATH", "HOME", "PKG_CONFIG_PATH") if name in os.environ
            }
            make = ["make", f"-j{os.cpu_count()}", "CUDA=0", "VIDEO=0", "CFLAGS=-O0", f"COMMIT={COMMIT}"]
            subprocess.run(make, cwd=folder, env=plain, check=True)
            (folder / "built").touch()
    return folder / "build/bin"
