"""QLoRA against PyTorch on bitsandbytes' dequantised weights, and FP8 matmuls as the CPU emulates them."""

import re

import pytest
from support import reference
from support.checkpoints import checkpoint
from support.data import chat_data
from support.programs import train
from support.quantised import dequantised, quantise_layers
from support.reference import PROJECTIONS, assert_close, assert_same_step, our_step

pytestmark = pytest.mark.reference

# bitsandbytes rounds FP4 at 0.583333 on a GPU, as we do, but at 0.5833333 on a CPU.
# No weight of this model lies between the two.
FAMILY = "qwen2.5-vl"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return chat_data(tmp_path_factory.mktemp("data"), count=5)


@pytest.fixture(scope="module")
def samples(data, tmp_path_factory):
    return reference.dump(checkpoint(FAMILY), data, tmp_path_factory.mktemp("dump"))


@pytest.mark.parametrize(
    "flags", [dict(bits=4), dict(bits=4, quant_type="fp4", double_quant=False), dict(bits=8)], ids=str
)
def test_qlora(flags, data, samples, tmp_path):
    model = quantise_layers(reference.load(checkpoint(FAMILY)), 2, **flags)
    model = reference.with_adapter(
        model, tmp_path / "adapter", target_modules=["q_proj", "up_proj", "down_proj"]
    )
    assert_same_step(
        our_step(checkpoint(FAMILY), data, tmp_path / "out", adapter=tmp_path / "adapter", **flags),
        model,
        samples,
    )


@pytest.mark.parametrize("family", ["qwen3-vl", "mplug-owl"])
def test_qlora_in_other_families(family, data, tmp_path):
    from support import mplug_owl

    if family == "mplug-owl":
        folder = mplug_owl.write_checkpoint(tmp_path / "model", attention_probs_dropout_prob=0.0)
    else:
        folder = checkpoint(family)
    model, adapter = quantise_layers(reference.load(folder), None, bits=4), tmp_path / "adapter"
    model = reference.with_adapter(model, adapter, target_modules=PROJECTIONS)
    ours = our_step(folder, data, tmp_path / "out", adapter=adapter, bits=4)
    assert_same_step(ours, model, reference.dump(folder, data, tmp_path / "dump"))


def test_qlora_on_a_quantised_tower(data, samples, tmp_path):
    model, adapter = quantise_layers(reference.load(checkpoint(FAMILY)), 2, bits=4), tmp_path / "adapter"
    for tensor in model.model.visual.blocks.parameters():
        if tensor.ndim == 2:
            tensor.data = dequantised(tensor.data, bits=4)
    model = reference.with_adapter(model, adapter, target_modules=[*PROJECTIONS, "qkv"])
    flags = dict(adapter=adapter, bits=4, quantize_vision_tower=True)
    assert_same_step(our_step(checkpoint(FAMILY), data, tmp_path / "out", **flags), model, samples)


def test_merge_says_that_the_adapter_knew_other_weights(data, tmp_path):
    base = {"model_name_or_path": checkpoint(FAMILY)}
    train(**base, data_path=data, output_dir=tmp_path / "adapter", lora_enable=True, bits=4, max_steps=1)
    said = train("merge", **base, adapter=tmp_path / "adapter", output_dir=tmp_path / "merged").stderr
    assert "into the unquantised weights" in said and "trained on weights quantised to nf4" in said


def test_dropout_on_quantised_weights_equals_peft_with_the_same_masks(data, samples, tmp_path):
    from support import adapters

    model, adapter = quantise_layers(reference.load(checkpoint(FAMILY)), 2, bits=4), tmp_path / "adapter"
    targets = rf".*language_model.*\.({'|'.join(PROJECTIONS)})"
    model = reference.with_adapter(model, adapter, target_modules=targets, lora_dropout=0.3)
    ours = our_step(checkpoint(FAMILY), data, tmp_path / "out", adapter=adapter, bits=4, shuffle=False)
    assert_same_step(ours, adapters.use_our_masks(model, samples, 0.3), samples)


@pytest.mark.parametrize("family", ["qwen3-vl", "qwen3-vl-moe"])
@pytest.mark.parametrize(("bits", "dropout"), [(4, 0), (8, 0), (4, 0.2)])
def test_slabs_give_the_results_of_whole_matrices(family, bits, dropout, data, tmp_path):
    """Each wide matrix has several slabs both ways, and one spans the gate's end and its padding."""
    from support import adapters

    sizes = dict(hidden_size=300, intermediate_size=1100, moe_intermediate_size=270, num_hidden_layers=2)
    folder, adapter = checkpoint(family, text=sizes), tmp_path / "adapter"
    model, samples = reference.load(folder), reference.dump(folder, data, tmp_path / "dump")
    adapters.quantise_decoder(model, bits)
    targets = reference.targets_in(model, reference.DECODER, experts=not dropout)
    model = reference.with_adapter(model, adapter, lora_dropout=dropout, **targets)
    whole, slabs = (
        our_step(folder, data, tmp_path / str(degree), adapter=adapter, recomputation=degree, bits=bits)
        for degree in (3, 4)
    )
    assert_close(slabs[1], whole[1], tolerance=0)
    if not dropout:
        assert_same_step(slabs, model, samples)


def test_slabs_of_a_tower_take_their_part_of_the_bias(data, tmp_path):
    folder = checkpoint(FAMILY, vision={"intermediate_size": 563})
    flags = dict(lora_enable=True, vision_lora=True, bits=4, quantize_vision_tower=True)
    whole, slabs = (our_step(folder, data, tmp_path / str(n), recomputation=n, **flags) for n in (3, 4))
    assert_close(slabs[1], whole[1], tolerance=0)


def test_unfrozen_layers_are_not_quantised(data, samples, tmp_path):
    model = quantise_layers(reference.load(checkpoint(FAMILY)), 1, bits=8)
    reference.train_only(model, lambda name: "layers.1." in name or "visual" in name)
    ours = our_step(checkpoint(FAMILY), data, tmp_path / "out", bits=8, freeze_llm=True, unfreeze_topk_llm=1)
    assert_same_step(ours, model, samples)


@pytest.mark.parametrize("family", ["qwen2-vl", "qwen2.5-vl"])
@pytest.mark.parametrize("trains", ["all", "decoder", "adapters"])
def test_fp8_is_near_float32_at_every_degree_of_recomputation(family, trains, data, tmp_path):
    """One rounding to E5M2 costs about 5%, and a gradient passes twenty. So each tensor must point the
    right way, and the whole must have the right length, which a wrong scale would change. No tensor may be
    much farther off than when PyTorch rounds the same operands."""
    import torch
    from support.rounding import Yardstick

    rope = {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [2, 3, 3]}
    width = {"embed_dim" if family == "qwen2-vl" else "hidden_size": 48}
    folder, flags = checkpoint(family, text={"hidden_size": 96, "rope_parameters": rope}, vision=width), {}
    model = reference.load(folder)
    if trains == "decoder":
        flags["freeze_vision_tower"] = True
    if trains == "adapters":
        flags["adapter"] = tmp_path / "adapter"
        model = reference.with_adapter(model, flags["adapter"], target_modules=[*PROJECTIONS, "qkv"])
    exact = our_step(folder, data, tmp_path / "exact", **flags)
    loss, gradients = our_step(folder, data, tmp_path / "0", fp8=True, **flags)
    assert loss == pytest.approx(exact[0], rel=0.01)
    pairs = [(gradients[name].flatten(), tensor.flatten()) for name, tensor in exact[1].items()]
    assert all(0.9 < torch.cosine_similarity(ours, theirs, dim=0) < 0.99999 for ours, theirs in pairs)
    ours, theirs = (torch.cat(side).norm().item() for side in zip(*pairs, strict=True))
    assert ours == pytest.approx(theirs, rel=0.05)
    Yardstick(model, reference.dump(folder, data, tmp_path / "dump"), torch.float32).check(
        gradients, fp8=True
    )
    for degree in (1, 2, 4):
        again = our_step(folder, data, tmp_path / str(degree), fp8=True, recomputation=degree, **flags)
        assert_close(again[1], gradients, tolerance=0)


def fp8_calls(model, data, output, **flags):
    """Counts a profile's calls of an operation, given as a pattern."""
    said = train(model_name_or_path=model, data_path=data, output_dir=output, fp8=True, profile=True, **flags)
    return lambda name: sum(map(int, re.findall(rf"^{name} +(\d+) +\d+\.", said.stderr, re.MULTILINE)))


@pytest.mark.parametrize(("depth", "tower_trains"), [(2, False), (8, False), (8, True)])
def test_fp8_spares_the_sensitive_matmuls(depth, tower_trains, data, tmp_path):
    """A block has four matrices. The decoder's qkv is the only one that is 256 high."""
    model = tmp_path / "model"
    train("init", preset="qwen2.5-vl-tiny", output_dir=model, decoder_layers=depth, tower_layers=depth)
    calls = fp8_calls(model, data, tmp_path / "out", max_steps=1, freeze_vision_tower=not tower_trains)
    assert calls(r"cross_entropy \d+") == 1
    end = 1 if depth >= 8 else 0
    tower_forward = 0 if tower_trains else depth - end
    assert calls(r"matmul_rotary 128 -> 384 fp8") == calls(r"matmul 128 -> 128 \+ fp8") == tower_forward
    mlps = tower_forward + depth - 2 * end
    assert calls(r"matmul_activate 128 -> 768 fp8") == calls(r"matmul 384 -> 128 \+ fp8") == mlps
    for qkv in ("matmul_rotary 128 -> 256", "matmul 256 -> 128 back", "accumulate_matmul 256 x 128 bias"):
        assert calls(qkv) == depth
    backward = (3 + 4 * tower_trains) * depth
    assert calls(r"accumulate_matmul \d+ x \d+ fp8") == backward
    assert calls(r"matmul(?:_activate_backward)? \d+ -> \d+ fp8") == backward


def test_fp8_takes_its_scales_from_the_operations_that_write_the_operands(data, tmp_path):
    """What is left to measure: each matrix once in a step. In each pass, the last decoder block's labelled
    rows of the attention's output, and twice each, the gradient that enters the top of either stack."""
    train("init", preset="qwen2.5-vl-tiny", output_dir=tmp_path / "model", decoder_layers=3, tower_layers=3)
    calls = fp8_calls(tmp_path / "model", data, tmp_path / "out", max_steps=2, pack_tokens=200)
    passes = calls(r"cross_entropy \d+")
    assert passes > 1
    assert calls(r"to_fp8, measuring \d+") == 3 * 3 + 4 * 3 + 5 * passes
