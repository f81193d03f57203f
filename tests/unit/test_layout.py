"""The rules of docs/architecture.md that a program can check."""

import re

import pytest
from support.programs import ROOT

MAY_INCLUDE = {
    "shared": {"shared", "proto"},
    "prep": {"prep", "shared", "proto"},
    "kernels": {"kernels", "shared"},
    "train": {"train", "kernels", "shared", "proto"},
}


def sources(folder):
    return [path for path in (ROOT / folder).rglob("*") if path.suffix in (".c", ".h", ".cu", ".cuh")]


@pytest.mark.parametrize("folder", MAY_INCLUDE)
def test_includes_go_one_way(folder):
    included = {
        (path, name) for path in sources(folder) for name in re.findall(r'#include "(.+)"', path.read_text())
    }
    assert included
    assert not [(path, name) for path, name in included if name.split("/")[0] not in MAY_INCLUDE[folder]]


def test_cuda_stays_in_its_folder():
    cuda = [
        path
        for folder in MAY_INCLUDE
        for path in sources(folder)
        if re.search("#include <cu[db]", path.read_text())
    ]
    assert cuda
    assert all(path.is_relative_to(ROOT / "kernels/cuda") for path in cuda)
