"""Experts in files and in adapters, against transformers and peft."""

import json
import shutil

import pytest
from support import reference
from support.checkpoints import checkpoint
from support.data import chat_data
from support.programs import train
from support.reference import DELTA_NET, PROJECTIONS, assert_close, assert_same_step, our_step

pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings("ignore::UserWarning")]

BOTH = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ONE_STEP = dict(max_steps=1, learning_rate=0.01, adam_epsilon=1e-4, save_strategy="no")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return chat_data(tmp_path_factory.mktemp("data"), count=3)


def stored(folder):
    from safetensors.torch import load_file

    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def transposed(name, tensor):
    return {name: tensor.transpose(1, 2)}


def apart(name, tensor):
    module, last = name.rsplit(".", 1)
    layers = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
    return {
        f"{module}.{number}.{layer}.weight": matrix
        for number, expert in enumerate(tensor)
        for layer, matrix in zip(layers, expert.chunk(len(layers)), strict=True)
    }


def as_published(family, folder, dtype="float32"):
    """Qwen3-VL has its experts transposed. Qwen3.5 may have them one by one, and has a head for drafting."""
    import torch
    from safetensors.torch import save_file

    shutil.copytree(checkpoint(family), folder)
    layout, tensors = transposed if family == "qwen3-vl-moe" else apart, {}
    for name, tensor in stored(folder).items():
        tensors |= layout(name, tensor) if ".experts." in name else {name: tensor}
    if family == "qwen3.5-moe":
        tensors["mtp.layers.0.mlp.experts.0.up_proj.weight"] = torch.rand(1030, 1030)
    tensors = {
        name: tensor.to(getattr(torch, dtype)).contiguous().clone() for name, tensor in tensors.items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def layout_of(folder):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in stored(folder).items()}


@pytest.mark.parametrize("family", ["qwen3-vl-moe", "qwen3.5-moe"])
def test_each_layout_trains_alike_and_is_kept(family, data, tmp_path):
    source = as_published(family, tmp_path / "source")
    for name, folder in {"plain": checkpoint(family), "published": source}.items():
        train(model_name_or_path=folder, data_path=data, output_dir=tmp_path / name, **ONE_STEP)
    assert layout_of(tmp_path / "published") == layout_of(source) != layout_of(checkpoint(family))
    before, plain, published = (
        reference.load(folder).state_dict() for folder in (source, tmp_path / "plain", tmp_path / "published")
    )
    assert_close(published, plain, tolerance=0)
    assert not [name for name in before if ".experts." in name and before[name].equal(published[name])]


@pytest.mark.parametrize("family", ["qwen3-vl-moe", "qwen3.5-moe"])
def test_each_layout_is_saved_in_fp32_on_request(family, data, tmp_path):
    source = as_published(family, tmp_path / "source", "bfloat16")
    for name in ("source", "fp32"):
        flags = dict(ONE_STEP, save_precision=name, output_dir=tmp_path / f"in-{name}")
        train(model_name_or_path=source, data_path=data, **flags)
    rounded, kept = stored(tmp_path / "in-source"), stored(tmp_path / "in-fp32")
    for name, tensor in rounded.items():
        assert kept[name].bfloat16().equal(tensor), name
    experts = [name for name in kept if ".experts." in name and not name.startswith("mtp.")]
    assert experts and not [name for name in experts if kept[name].equal(rounded[name].float())]


@pytest.mark.parametrize("family", ["qwen3-vl-moe", "qwen3.5-moe"])
def test_frozen_and_unused_tensors_keep_every_bit(family, data, tmp_path):
    source = as_published(family, tmp_path / "source", "bfloat16")
    flags = dict(model_name_or_path=source, data_path=data, freeze_llm=True, **ONE_STEP)
    train(output_dir=tmp_path / "out", **flags | {"save_strategy": "steps", "save_steps": 1})
    before, after = stored(source), stored(tmp_path / "out")
    assert after.keys() == before.keys()
    assert [name for name in before if "visual" not in name and not before[name].equal(after[name])] == []
    loss = reference.backward(reference.load(source), reference.dump(source, data, tmp_path / "dump"))
    assert reference.log(tmp_path / "out")[0] == pytest.approx(loss, abs=reference.LOSS_TOLERANCE)


def test_faults_among_single_experts_are_named(data, tmp_path):
    from safetensors.torch import save_file

    source = as_published("qwen3.5-moe", tmp_path / "source")
    tensors, experts = stored(source), "model.language_model.layers.1.mlp.experts"
    one = f"{experts}.3.up_proj.weight"
    for changed, message in [
        ({name: tensor for name, tensor in tensors.items() if name != one}, f"tensor {one} is missing"),
        (
            tensors | {one: tensors[one][1:].clone()},
            "shape is [18, 72], but the configuration needs [19, 72]",
        ),
        (
            tensors | {f"{experts}.down_proj": stored(checkpoint("qwen3.5-moe"))[f"{experts}.down_proj"]},
            "it repeats",
        ),
        (tensors | {f"{experts}.7.up_proj.weight": tensors[one].clone()}, "has no place for it"),
    ]:
        save_file(changed, source / "model.safetensors")
        assert message in train("eval", model_name_or_path=source, data_path=data, status=1).stderr


ADAPTERS = {
    "everything": ("qwen3.5-moe", [*PROJECTIONS, *DELTA_NET, "shared_expert_gate"], BOTH, 16),
    "everything, in 4 bits": ("qwen3.5-moe", [*PROJECTIONS, *DELTA_NET], BOTH, 4),
    "one tensor, in 8 bits": ("qwen3-vl-moe", ["q_proj"], BOTH[:1], 8),
}


@pytest.mark.parametrize("case", ADAPTERS)
def test_gradients_of_an_adapter_from_peft(case, data, tmp_path):
    from support.adapters import quantise_decoder

    family, modules, tensors, bits = ADAPTERS[case]
    folder, model = checkpoint(family), reference.load(checkpoint(family))
    if bits < 16:
        quantise_decoder(model, bits)
    model = reference.with_adapter(
        model, tmp_path / "adapter", target_modules=modules, target_parameters=tensors
    )
    flags = dict(adapter=tmp_path / "adapter", bits=bits)
    ours = our_step(folder, data, tmp_path / "kept", recomputation=0, **flags)
    assert_same_step(ours, model, reference.dump(folder, data, tmp_path / "dump"))
    assert_close(
        our_step(folder, data, tmp_path / "again", recomputation=4, **flags)[1], ours[1], tolerance=0
    )


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3-vl-moe", {}),
        ("qwen3.5-moe", dict(lora_target_modules="up_proj,down_proj,in_proj_qkv", unfreeze_topk_llm=1)),
    ],
)
def test_an_adapter_gives_its_loss_in_peft_and_merged(family, flags, data, tmp_path):
    import peft

    source, adapter, merged = (
        as_published(family, tmp_path / "source"),
        tmp_path / "lora",
        tmp_path / "merged",
    )
    base = dict(model_name_or_path=source, data_path=data)
    train(**base, output_dir=adapter, lora_enable=True, lora_rank=3, **ONE_STEP, **flags)
    train("merge", model_name_or_path=source, adapter=adapter, output_dir=merged)
    assert layout_of(merged) == layout_of(source)

    wrapped = peft.PeftModel(reference.load(source), peft.PeftConfig.from_pretrained(adapter))
    report = wrapped.load_adapter(adapter, "default")
    assert not report.unexpected_keys and not report.missing_keys, report
    of_experts = [
        tensor for name, tensor in stored(adapter).items() if ".experts." in name and "lora_B" in name
    ]
    assert len(of_experts) == 4 and all(tensor.any() for tensor in of_experts)

    samples = reference.dump(source, data, tmp_path / "dump")
    loss = json.loads(train("eval", **base, adapter=adapter).stdout)["eval_loss"]
    assert loss < reference.log(adapter)[0] - 0.05
    for model in (wrapped, reference.load(merged)):
        assert reference.backward(model.requires_grad_(False), samples) == pytest.approx(loss, abs=1e-4)


def test_adapters_on_experts_follow_the_states_precision(data, tmp_path):
    folder = checkpoint("qwen3-vl-moe")
    reference.with_adapter(
        reference.load(folder), tmp_path / "adapter", target_modules=[], target_parameters=BOTH
    )
    exact, rounded = (
        our_step(folder, data, tmp_path / precision, adapter=tmp_path / "adapter", state_precision=precision)[
            1
        ]
        for precision in ("fp32", "bf16")
    )
    assert all(1e-4 < error < 2**-7 for error in reference.errors(rounded, exact).values())
    flags = dict(preset="qwen3-vl-30b-a3b", lora_enable=True, bits=4, model_max_length=1536, device=None)
    train(dry_run=True, memory_limit_gib=24, **flags)


def test_dropout_on_experts_is_refused_with_the_way_out(data, tmp_path):
    flags = dict(
        model_name_or_path=checkpoint("qwen3.5-moe"), data_path=data, output_dir=tmp_path, **ONE_STEP
    )
    flags |= dict(lora_enable=True, lora_dropout=0.05)
    assert "--lora_exclude_modules experts" in train(**flags, status=2).stderr
    train(**flags, lora_exclude_modules="experts")
    adapted = {name.split(".lora_")[0].rsplit(".", 1)[1] for name in stored(tmp_path)}
    assert adapted == {*PROJECTIONS, *DELTA_NET, "shared_expert_gate"}
