"""What the gradient check leaves out, on the GPU against the CPU, on tiny presets and without PyTorch."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.data import chat, chat_data, class_data, picture, write_records
from support.gpu import DEVICE, MARKS
from support.inspecting import tiny_model
from support.programs import train
from support.reference import log
from support.runs import edit_weights

pytestmark = MARKS

LORA = dict(lora_enable=True, lora_target_modules="all", vision_lora=True)
CASES = {
    "adapters with dropout, recomputed": ("qwen3-vl", dict(LORA, lora_dropout=0.1, recomputation=4)),
    "attention dropout": ("mplug-owl", dict(recomputation=2)),
    "4 bits": ("qwen2.5-vl", dict(LORA, bits=4, recomputation=1)),
    "8 bits": ("qwen2-vl", dict(LORA, bits=8)),
    "classifier": (
        "qwen2-vl",
        dict(task="classify", mlp_head_dim=20, mlp_head_dropout=0.1, loss_type="focal_loss", focal_gamma=2),
    ),
}


def round_to_bf16(tensors):
    """A GPU rounds weights to bf16 before it quantises them, so float32 ones would get other codes there."""
    for name, tensor in tensors.items():
        tensors[name] = (tensor.view(np.uint32) & 0xFFFF0000).view(np.float32)


@pytest.mark.parametrize("case", CASES)
def test_a_step_follows_the_cpu(case, tmp_path):
    """The two draw the same masks. A wrong term moves a gradient by its own size; bf16, by a few percent."""
    family, flags = CASES[case]
    data = (class_data if "task" in flags else chat_data)(tmp_path, count=8)
    model = shutil.copytree(tiny_model(family), tmp_path / "model")
    if "bits" in flags:
        edit_weights(model, round_to_bf16)
    flags = dict(flags, model_name_or_path=model, data_path=data, max_steps=2, logging_steps=1)
    if "lora_enable" in flags:
        train(**flags, learning_rate=0.01, output_dir=tmp_path / "adapter")
        flags["adapter"] = tmp_path / "adapter"
    for name, device in (("cpu", "cpu"), ("gpu", DEVICE)):
        train(
            **flags,
            device=device,
            output_dir=tmp_path / name,
            dump_gradients=tmp_path / f"{name}.safetensors",
        )

    exact, ours = (load_file(tmp_path / f"{name}.safetensors") for name in ("cpu", "gpu"))
    floor = 1e-3 * max(np.linalg.norm(tensor) for tensor in exact.values())
    errors = {k: np.linalg.norm(ours[k] - exact[k]) / max(np.linalg.norm(exact[k]), floor) for k in exact}
    median = np.median(list(errors.values()))
    print(f"\n  {case}: median distance {median:.4f}, worst {max(errors.values()):.4f}")
    assert not [name for name, tensor in exact.items() if "lora_" in name and not tensor.any()]
    assert median < 0.02
    assert not {name: error for name, error in errors.items() if not error < 0.15}
    for key in ("loss", "grad_norm"):
        assert log(tmp_path / "gpu", key) == pytest.approx(log(tmp_path / "cpu", key), rel=0.05)


def test_predict_repeats_what_was_learned(tmp_path):
    data = chat_data(tmp_path, count=6)
    flags = dict(data_path=data, device=DEVICE)
    train(
        model_name_or_path=tiny_model("qwen3-vl"),
        output_dir=tmp_path / "out",
        max_steps=200,
        learning_rate=2e-3,
        **flags,
    )
    done = train("predict", model_name_or_path=tmp_path / "out", max_new_tokens=60, **flags)
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(lines) == 6
    assert [line["prediction"] for line in lines] == [line["reference"] for line in lines]


def test_large_attention_without_tensor_cores_warns_once(tmp_path):
    model = shutil.copytree(tiny_model("qwen2-vl"), tmp_path / "model")
    picture(tmp_path / "a.png", (1288, 840))
    data = write_records(tmp_path / "a.jsonl", [chat("<image>What?", "A disc.", images=["a.png"])])
    flags = dict(model_name_or_path=model, data_path=data, max_pixels=1288 * 840, device=DEVICE)
    assert "tensor cores" not in train("eval", **flags).stderr
    config = json.loads((model / "config.json").read_text())
    config["vision_config"]["num_heads"] = 32
    (model / "config.json").write_text(json.dumps(config))
    assert train("eval", **flags).stderr.count("attention with heads of 4 has") == (DEVICE == "cuda")
