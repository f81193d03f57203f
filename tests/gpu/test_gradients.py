"""At the published widths, each gradient is at most twice as far from float32 as PyTorch's own bf16.

With --fp8, PyTorch rounds the same matmuls' operands to FP8. Run with -s to see the worst ratios.
"""

import shutil

import pytest
from support import reference
from support.gpu import DEVICE, MARKS

pytestmark = [*MARKS, pytest.mark.reference]


def yardstick_of(model, folder, data, scratch):
    import torch
    from support.rounding import Yardstick

    yardstick = Yardstick(model.to(DEVICE), reference.dump(folder, data, scratch / "dump"), torch.bfloat16)
    yield yardstick
    vars(yardstick).clear()
    model.to("meta")
    torch.cuda.empty_cache()


@pytest.fixture(scope="module")
def whole(folder, data, tmp_path_factory):
    yield from yardstick_of(reference.load(folder), folder, data, tmp_path_factory.mktemp("whole"))


@pytest.fixture(scope="module")
def adapted(folder, data, tmp_path_factory):
    model = reference.with_adapter(
        reference.load(folder), folder / "adapter", r=16, target_modules=reference.PROJECTIONS
    )
    yield from yardstick_of(model, folder, data, tmp_path_factory.mktemp("adapted"))


def check(yardstick, folder, data, scratch, repeats=1, **flags):
    """With `repeats`, the step has the data so many times, in about as many packs."""
    import torch

    flags = {"state_precision": "fp32", "recomputation": 0, **flags}  # whatever memory is free
    if repeats > 1:
        flags["pack_tokens"] = sum(len(sample["input_ids"]) for sample in yardstick.samples)
        repeated = data.with_name("repeated.jsonl")
        repeated.write_text(data.read_text() * repeats)
        data = repeated
    torch.cuda.empty_cache()
    try:
        loss, gradients = reference.our_step(folder, data, scratch / "out", device=DEVICE, **flags)
        frozen = TOWERS if flags.get("freeze_vision_tower") else ()
        trained = [name for name in yardstick.exact if not name.startswith(frozen) or "merger" in name]
        assert sorted(gradients) == sorted(trained)
        yardstick.check(gradients, flags.get("fp8", False), repeats)
        assert loss == pytest.approx(yardstick.loss, rel=0.01 if flags.get("fp8") else 2**-8)
    finally:
        shutil.rmtree(scratch)


TOWERS = ("model.visual.", "vision_model.")
# Over 18 packs, gradients add up, and the matmuls' algorithms are chosen by timing.
PATHS = {
    "default": {},
    "many_packs": {"repeats": 18},
    "bf16_state": {"state_precision": "bf16", "repeats": 8, "freeze_vision_tower": True, "recomputation": 1},
    "recomputed_2": {"recomputation": 2},
    "recomputed_3": {"recomputation": 3},
    "recomputed_4": {"recomputation": 4, "state_precision": "bf16"},
    "deterministic": {"full_determinism": True},
    "sm80_attention": {"env": {"VLTUNE_ATTENTION": "sm80"}},
    "fp8": {"fp8": True, "repeats": 2},
    "fp8_bf16_state": {"fp8": True, "state_precision": "bf16", "repeats": 8, "freeze_vision_tower": True},
    "fp8_recomputed": {"fp8": True, "recomputation": 3},
}


@pytest.mark.parametrize("path", PATHS)
def test_whole_model(path, whole, folder, data, tmp_path):
    check(whole, folder, data, tmp_path, **PATHS[path])


@pytest.mark.parametrize("path", ["default", "many_packs", "recomputed_4", "fp8"])
def test_lora(path, adapted, folder, data, tmp_path):
    check(adapted, folder, data, tmp_path, adapter=folder / "adapter", **PATHS[path])
