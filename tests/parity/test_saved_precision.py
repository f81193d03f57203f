"""Updates that are too small for the source's type: the warning, and --save_precision fp32."""

import filecmp
import json
import shutil

import pytest
from support import reference
from support.checkpoints import checkpoint
from support.data import chat_data
from support.programs import train

pytestmark = pytest.mark.reference

RATE, WARNING = 1e-5, "--save_precision fp32 keeps every change"
SOURCES = [
    ("qwen2-vl", dict(published=True, sharded=True, tied=True, dtype="bfloat16")),
    ("qwen3-vl-moe", dict(dtype="bfloat16")),
    ("smolvlm", dict(dtype="float16")),
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return chat_data(tmp_path_factory.mktemp("data"), 4)


def one_step(source, data, output, **flags):
    flags = dict(learning_rate=RATE, max_steps=1, per_device_train_batch_size=4, save_strategy="no") | flags
    return train(model_name_or_path=source, data_path=data, output_dir=output, **flags)


def weights(model):
    return {name: tensor.detach().clone() for name, tensor in model.named_parameters()}


def as_users_load_it(folder):
    """With no type given, so that the configuration decides."""
    from transformers import AutoModelForImageTextToText

    return weights(AutoModelForImageTextToText.from_pretrained(folder))


def share_lost(start, ours, theirs):
    """Our distance from their weights, over the size of their change."""
    lost = sum((ours[name].float() - theirs[name]).square().sum() for name in start)
    return float(lost / sum((theirs[name] - start[name]).square().sum() for name in start)) ** 0.5


def types(folder):
    from safetensors.torch import load_file

    return {name: x.dtype for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}


@pytest.mark.parametrize(("family", "options"), SOURCES)
def test_fp32_keeps_the_step_that_pytorch_takes(family, options, data, tmp_path):
    import torch

    source, flags = checkpoint(family, **options), dict(adam_epsilon=1e-6, max_grad_norm=0)
    model = reference.load(source)
    start = weights(model)
    reference.backward(model, reference.dump(source, data, tmp_path / "dump"))
    torch.optim.AdamW(model.parameters(), lr=RATE, eps=1e-6, weight_decay=0).step()

    assert WARNING in one_step(source, data, tmp_path / "rounded", **flags).stderr
    assert WARNING not in one_step(source, data, tmp_path / "kept", save_precision="fp32", **flags).stderr
    rounded, kept = (as_users_load_it(tmp_path / name) for name in ("rounded", "kept"))
    assert share_lost(start, kept, weights(model)) < 0.01
    assert share_lost(start, rounded, weights(model)) > 0.5
    assert all(kept[name].to(tensor.dtype).equal(tensor) for name, tensor in rounded.items())


def test_frozen_tensors_keep_their_type_and_the_dry_run_knows_the_size(data, tmp_path):
    import torch

    source = checkpoint(SOURCES[0][0], **SOURCES[0][1])
    flags = dict(save_precision="fp32", freeze_vision_tower=True)
    plan = json.loads(one_step(source, data, tmp_path, dry_run=True, **flags).stdout)
    one_step(source, data, tmp_path, **flags)
    for name, dtype in types(tmp_path).items():
        assert dtype == (torch.bfloat16 if "visual." in name and "merger" not in name else torch.float32), (
            name
        )
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert plan["disk_bytes"] == pytest.approx(index["metadata"]["total_size"], rel=0.02)


def test_a_merge_in_fp32_keeps_what_peft_adds(data, tmp_path):
    from peft import PeftModel

    source, adapter = checkpoint(SOURCES[0][0], **SOURCES[0][1]), tmp_path / "adapter"
    said = one_step(
        source, data, adapter, lora_enable=True, freeze_merger=False, save_precision="fp32"
    ).stderr
    assert "--save_precision fp32 --output_dir merged" in said and "vllm serve merged --dtype float32" in said
    start = weights(reference.load(source))
    theirs = weights(PeftModel.from_pretrained(reference.load(source), adapter).merge_and_unload())
    lost = {}
    for precision in ("source", "fp32"):
        output = tmp_path / precision
        done = train("merge", adapter=adapter, output_dir=output, save_precision=precision)
        assert (WARNING in done.stderr) == (precision == "source")
        ours = as_users_load_it(output)
        parts = [
            {name: x for name, x in start.items() if part in name} for part in ("merger", "language_model")
        ]
        lost[precision] = [share_lost(part, ours, theirs) for part in parts]
    assert max(lost["fp32"]) < 0.01 < 0.5 < min(lost["source"])


def test_a_configuration_that_names_no_type_gets_one(data, tmp_path):
    import torch

    source = shutil.copytree(checkpoint(SOURCES[0][0], **SOURCES[0][1]), tmp_path / "source")
    config = json.loads((source / "config.json").read_text())
    for section in (config, config["vision_config"]):
        for key in ("dtype", "torch_dtype"):
            section.pop(key, None)
    (source / "config.json").write_text(json.dumps(config))
    one_step(source, data, tmp_path / "out", save_precision="fp32", freeze_llm=True)
    assert {tensor.dtype for tensor in as_users_load_it(tmp_path / "out").values()} == {torch.float32}


def test_a_finished_run_says_how_to_write_its_model_again(data, tmp_path):
    source, flags = checkpoint(dtype="bfloat16"), dict(save_strategy="steps", save_steps=1)
    one_step(source, data, tmp_path / "first", **flags)
    assert "--resume_from_checkpoint" not in one_step(source, data, tmp_path / "first", **flags).stderr
    flags["save_precision"] = "fp32"
    assert "--resume_from_checkpoint" in one_step(source, data, tmp_path / "first", **flags).stderr
    one_step(
        source, data, tmp_path / "again", resume_from_checkpoint=tmp_path / "first/checkpoint-1", **flags
    )
    one_step(source, data, tmp_path / "direct", **flags)
    assert filecmp.cmp(
        *(tmp_path / name / "model.safetensors" for name in ("again", "direct")), shallow=False
    )


@pytest.mark.parametrize(
    ("dtype", "flags", "warns"),
    [
        ("float32", dict(), False),
        ("bfloat16", dict(lora_enable=True), False),
        ("bfloat16", dict(save_final_model=False), False),
        ("bfloat16", dict(save_final_model=False, save_strategy="steps", save_only_model=True), True),
        ("bfloat16", dict(state_precision="bf16"), True),  # norms and biases keep float32 state
    ],
)
def test_the_warning_comes_where_something_is_rounded(dtype, flags, warns, data, tmp_path):
    assert (WARNING in one_step(checkpoint(dtype=dtype), data, tmp_path, **flags).stderr) == warns
