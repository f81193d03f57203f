"""Has `make` build the wheel's programs. Its variables, such as CUDA_ARCHS, come from the environment."""

import os
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

MAKE = ["make", "--no-print-directory", "-C", str(Path(__file__).parents[2])]
# `make wheel` names a finished build. BUILD is always set, since conda's compilers give it another meaning.
FINISHED = os.environ.get("VLTUNE_BUILD")
MAKE += [f"BUILD={FINISHED or 'build'}", "DESTDIR="]
MAKE += [f"--assume-old={target}" for target in ("all", "prep", "train") if FINISHED]


def nvidia_wheels(toolkit: str) -> list[str]:
    """Loose enough to share them with any PyTorch of the same major version of CUDA."""
    major, minor = map(int, toolkit.split("."))
    cublas = "nvidia-cublas-cu12" if major == 12 else "nvidia-cublas"
    return [f"{cublas}>={major}.{minor},<{major + 1}", f"nvidia-nccl-cu{major}>=2.14"]


class Metadata(MetadataHookInterface):  # type: ignore[misc]
    def update(self, metadata: dict[str, Any]) -> None:
        version, *toolkit = subprocess.check_output([*MAKE, "-s", "wheel-versions"], text=True).split()
        metadata["version"] = version
        metadata["dependencies"] = nvidia_wheels(toolkit[0]) if toolkit else []


class Programs(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.tree = tempfile.TemporaryDirectory()
        jobs = os.environ.get("JOBS", len(os.sched_getaffinity(0)))
        if subprocess.run([*MAKE, f"-j{jobs}", "wheel-tree", f"PREFIX={self.tree.name}"]).returncode:
            raise SystemExit("The programs did not build. They need what scripts/packages/build.txt lists.")
        build_data["force_include"][self.tree.name] = "vltune"
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")
