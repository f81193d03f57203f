"""At the published widths, each gradient is at most twice as far from float32 as PyTorch's own bf16.

With --fp8, PyTorch rounds the same matmuls' operands to FP8. Run with -s to see the worst ratios.
"""

import copy
import shutil

import pytest
from support import reference
from support.gpu import DEVICE, MARKS

pytestmark = [*MARKS, pytest.mark.reference]


def yardstick_of(model, samples):
    import torch
    from support.rounding import Yardstick

    yardstick = Yardstick(model.to(DEVICE), samples, torch.bfloat16)
    yield yardstick
    vars(yardstick).clear()
    model.to("meta")
    torch.cuda.empty_cache()


@pytest.fixture(scope="module")
def base(folder, data, tmp_path_factory):
    """The model in float32, to be copied, and its samples."""
    return reference.load(folder), reference.dump(folder, data, tmp_path_factory.mktemp("dump"))


@pytest.fixture(scope="module")
def whole(base):
    yield from yardstick_of(copy.deepcopy(base[0]), base[1])


@pytest.fixture(scope="module")
def adapted(base, folder):
    model = copy.deepcopy(base[0])
    model = reference.with_adapter(model, folder / "adapter", r=16, **reference.targets_in(model))
    yield from yardstick_of(model, base[1])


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
        assert not [name for name in trained if "lora_" in name and not yardstick.exact[name].any()]
        yardstick.check(gradients, flags.get("fp8", False), repeats)
        assert loss == pytest.approx(yardstick.loss, rel=0.01 if flags.get("fp8") else 2**-8)
    finally:
        shutil.rmtree(scratch)


TOWERS = ("model.visual.", "vision_model.", "model.vision_model.")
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


@pytest.mark.parametrize("folder", ["qwen2-vl-2b", "qwen3-vl-2b", "smolvlm-256m"], indirect=True)
def test_lora_on_every_linear_layer(base, folder, data, tmp_path_factory):
    """The tower's gradient then has a margin, and the mergers need it without."""
    scratch = tmp_path_factory.mktemp("adapter")
    model = reference.with_adapter(
        copy.deepcopy(base[0]), scratch / "adapter", r=16, target_modules="all-linear"
    )
    for yardstick in yardstick_of(model, base[1]):
        assert [name for name in yardstick.exact if name.startswith(TOWERS)]
        check(yardstick, folder, data, scratch, adapter=scratch / "adapter")


ADAPTERS = {
    "4_bits": {"bits": 4},
    "8_bits": {"bits": 8},
    "dropout": {"lora_dropout": 0.1},
    "rank_64_dropout": {"rank": 64, "lora_dropout": 0.05},
    "4_bits_dropout_recomputed": {"bits": 4, "lora_dropout": 0.1, "recomputation": 4},
}


@pytest.mark.parametrize("case", ADAPTERS)
def test_quantised_weights_and_dropout(case, base, folder, data, tmp_path_factory):
    """PyTorch gets the dequantised weights and the same masks. No B is zero, so no term is."""
    from support import adapters

    flags, scratch = dict(ADAPTERS[case]), tmp_path_factory.mktemp("adapter")
    rank = flags.pop("rank", 16)
    model, samples = copy.deepcopy(base[0]).to(DEVICE), base[1]
    if "bits" in flags:
        adapters.quantise_decoder(model, flags["bits"])
    dropout = flags.get("lora_dropout", 0)
    targets = reference.targets_in(model, reference.DECODER, experts=not dropout)  # which take no dropout
    model = reference.with_adapter(model, scratch / "adapter", r=rank, lora_dropout=dropout, **targets)
    if dropout:
        adapters.use_our_masks(model, samples, dropout)
    for yardstick in yardstick_of(model, samples):
        assert not [name for name, gradient in yardstick.exact.items() if not gradient.any()]
        check(yardstick, folder, data, scratch, adapter=scratch / "adapter", shuffle=False, **flags)


def check_quantised_tower(base, folder, data, scratch, bits, **flags):
    from support import adapters

    model = copy.deepcopy(base[0]).to(DEVICE)
    if not hasattr(getattr(model, "model", None), "visual"):
        pytest.skip("the names are those of Qwen's towers")
    adapters.quantise_decoder(model, bits)
    for tensor in model.model.visual.blocks.parameters():
        if tensor.ndim == 2:
            tensor.data = adapters.dequantised(tensor.data, bits)
    targets = reference.targets_in(model, reference.DECODER)
    targets["target_modules"] += r"|.*visual\.blocks.*\.qkv"
    model = reference.with_adapter(model, scratch / "adapter", r=16, **targets)
    flags |= dict(adapter=scratch / "adapter", bits=bits, quantize_vision_tower=True)
    for yardstick in yardstick_of(model, base[1]):
        check(yardstick, folder, data, scratch, **flags)


def test_quantised_tower(base, folder, data, tmp_path_factory):
    check_quantised_tower(base, folder, data, tmp_path_factory.mktemp("adapter"), 4)


@pytest.mark.parametrize("folder", ["qwen2-vl-2b", "qwen3-vl-30b-a3b"], indirect=True)
@pytest.mark.parametrize("bits", [4, 8])
def test_slabs(bits, base, folder, data, tmp_path_factory):
    check_quantised_tower(base, folder, data, tmp_path_factory.mktemp("adapter"), bits, recomputation=4)
