"""A wheel trains on the GPU with NVIDIA's wheels in place of the toolkit. VLTUNE_WHEEL names its file."""

import os
import re
import sys
import zipfile
from pathlib import Path

import pytest
from support.data import chat_data
from support.gpu import DEVICE, MARKS, REHEARSING
from support.hosts import Process, Processes, rank_environment
from support.launchers import as_own_host
from support.programs import command, run
from support.runs import Job

WHEEL = os.environ.get("VLTUNE_WHEEL")
pytestmark = [*MARKS, pytest.mark.skipif(not WHEEL, reason="VLTUNE_WHEEL names no wheel")]

# What the wheel's vltune-train command runs.
TRAIN = [sys.executable, "-c", "import vltune._programs as programs; programs.become_train()"]
LOADER = """
import sys, torch, vltune
flags = dict(model_name_or_path=sys.argv[1], data_path=sys.argv[2])
(here,), (there,) = vltune.Batches(**flags), vltune.Batches(**flags, device=sys.argv[3])
assert {tensor.device.type for tensor in there.values()} == {sys.argv[3]}
torch.testing.assert_close(here, there, rtol=0, atol=1e-6, check_device=False)
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment, in which only the driver is left on the library path; a model; and data."""
    folder = tmp_path_factory.mktemp("wheel")
    zipfile.ZipFile(WHEEL).extractall(folder)
    for program in folder.glob("vltune/bin/*"):
        program.chmod(0o755)
    paths = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    driver = [path for path in paths if Path(path, "libcuda.so.1").exists()]
    env = {"PYTHONPATH": str(folder), "LD_LIBRARY_PATH": ":".join(driver)}
    run(*TRAIN, "init", preset="qwen2-vl-tiny", output_dir=folder / "model", env=env)
    return env, folder / "model", chat_data(folder, 8)


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_trains_without_the_toolkit(installed, tmp_path, ranks):
    env, model, data = installed
    env = env | {"LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": str(tmp_path / "loaded")}
    job = Job(tmp_path / "out", model_name_or_path=model, data_path=data, device=DEVICE, max_steps=12)
    line = command(*TRAIN, **job.flags, memory_limit_gib=8)
    with Processes() as processes:
        places = [rank_environment(n, ranks) | as_own_host(n) for n in range(ranks)] if ranks > 1 else [{}]
        for rank in [processes.add(Process(line, env | place)) for place in places]:
            assert rank.wait(timeout=200) == 0, rank.log
    assert job.column("loss")[-1] < 0.8 * job.column("loss")[0]

    logs = "".join(path.read_text() for path in tmp_path.glob("loaded.*"))
    loaded = {Path(path).name: path for path in re.findall(r"calling init: (/.*)", logs)}
    nvidias = {
        name.split(".")[0]: path for name, path in loaded.items() if re.match("lib(cublas|cudart|nccl)", name)
    }
    print(nvidias)
    assert REHEARSING or sorted(nvidias) == ["libcublasLt", "libnccl"][:ranks]
    assert all("-packages/nvidia/" in path for path in nvidias.values())


def test_the_loader_normalises_on_the_device(installed):
    env, model, data = installed
    run(sys.executable, "-c", LOADER, model, data, DEVICE, env=env)
