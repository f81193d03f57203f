"""Runs vltune-prep's commands on data, with a tiny model that needs no PyTorch."""

import atexit
import base64
import functools
import io
import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import load_file

from support.programs import PREP, TRAIN, run, tool


@functools.cache
def tiny_model(family="qwen2-vl"):
    """Made once in a test run. Copy it before changing it."""
    folder = tempfile.mkdtemp(prefix=f"vltune-{family}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    run(TRAIN, "init", preset=f"{family}-tiny", output_dir=Path(folder) / "model")
    return Path(folder) / "model"


def on(command, path, **flags):
    return run(PREP, command, **{"model_name_or_path": tiny_model(), "data_path": path, **flags})


def shown(path, record=0, **flags):
    """The tokens that `show` prints, with its marks."""
    return on("show", path, record=record, **flags).stdout.split("\n\n", 1)[1].removesuffix("\n")


def pictures_in(page):
    found = re.findall(r'src="data:image/png;base64,([^"]*)"', page.read_text())
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(digits)))) for digits in found]


def seen(path, record=0, **flags):
    """The pictures and frames of a record, as `show` says the model sees them."""
    page = path.with_suffix(".html")
    on("show", path, record=record, html=page, **flags)
    return pictures_in(page)


def dumped(path, **flags):
    """The tensors of each record that `dump` writes, by record."""
    with tempfile.TemporaryDirectory() as folder:
        on("dump", path, output_dir=folder, **flags)
        return {int(file.stem): load_file(file) for file in Path(folder).glob("*.safetensors")}


def index_of(path, **flags):
    """The "summary", the records of "train" and "eval", and each record's "sizes"."""
    flags = {"model_name_or_path": tiny_model(), "data_path": path, **flags}
    return json.loads(run(tool("prep/index"), **flags).stdout)


def refusal(path, status=1, **flags):
    """The error with which the data is refused before step 1."""
    with tempfile.TemporaryDirectory() as folder:
        done = on("dump", path, output_dir=Path(folder) / "dump", status=status, **flags)
        assert not list(Path(folder).iterdir())
    assert done.stderr.count("error:") == 1
    return done.stderr


def assert_all_equal(samples):
    first, *others = samples
    for number, sample in enumerate(others, 1):
        assert sample.keys() == first.keys(), number
        for name in first:
            np.testing.assert_array_equal(sample[name], first[name], f"{name} of sample {number}")
