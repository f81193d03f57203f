"""At the published widths, --full_determinism repeats a run bit for bit."""

import filecmp
import shutil

import pytest
from support.checkpoints import checkpoint
from support.data import chat_data
from support.gpu import DEVICE, MARKS
from support.programs import train
from support.runs import Job

pytestmark = MARKS

CASES = {
    "whole": {"state_precision": "bf16"},
    "fp8": {"state_precision": "bf16", "fp8": True},
    "lora": {"lora_enable": True, "vision_lora": True, "lora_dropout": 0.1},
}


@pytest.mark.parametrize("case", CASES)
def test_two_runs_write_the_same_weights(case, folder, data, tmp_path):
    """Enough steps that, without the flag, matmuls would be chosen by timing."""
    flags = {"model_name_or_path": folder, "data_path": data, "device": DEVICE, "full_determinism": True}
    flags |= {"max_steps": 20, "learning_rate": 1e-5, "save_strategy": "no", **CASES[case]}
    try:
        first, second = (Job(tmp_path / name, **flags).run() for name in "ab")
        assert first.history() == second.history()
        assert first.column("loss")[-1] < first.column("loss")[0]
        files = [path.name for path in first.folder.glob("*.safetensors")]
        assert files and filecmp.cmpfiles(first.folder, second.folder, files, shallow=False)[0] == files
    finally:
        shutil.rmtree(tmp_path)


@pytest.mark.reference
def test_fp32_saves_the_master_weights_that_the_bf16_model_is_rounded_from(tmp_path):
    from safetensors.torch import load_file

    flags = dict(model_name_or_path=checkpoint(dtype="bfloat16"), data_path=chat_data(tmp_path, count=8))
    flags |= dict(device=DEVICE, full_determinism=True, learning_rate=1e-5, max_steps=2, save_steps=1)
    for precision in ("source", "fp32"):
        train(**flags, save_precision=precision, output_dir=tmp_path / precision)
    for file in ("model.safetensors", "checkpoint-1/model.safetensors"):
        rounded, kept = (load_file(tmp_path / name / file) for name in ("source", "fp32"))
        assert all(kept[name].bfloat16().equal(tensor) for name, tensor in rounded.items())
        assert sum(not kept[name].equal(tensor.float()) for name, tensor in rounded.items()) > 0.9 * len(kept)
