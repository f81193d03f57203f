"""At the published widths, each gradient is at most twice as far from float32 as PyTorch's own bf16.

Models have three layers in each stack; VLTUNE_FULL_DEPTH=1 gives them all. VLTUNE_REHEARSE=1 runs the same
steps on the CPU with the tiny presets. Run with -s to see the worst ratios.
"""

import json
import os
import shutil

import pytest
from support import reference
from support.data import chat, picture, write_records
from support.programs import TRAIN, needs_gpu, run

REHEARSING = bool(os.environ.get("VLTUNE_REHEARSE"))
DEVICE = "cpu" if REHEARSING else "cuda"
DEPTH = {} if os.environ.get("VLTUNE_FULL_DEPTH") else dict(decoder_layers=3, tower_layers=3)

pytestmark = [pytest.mark.gpu, pytest.mark.reference, *([] if REHEARSING else [needs_gpu])]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Over 3,000 tokens for a Qwen model: enough for the products to take their fast paths."""
    folder = tmp_path_factory.mktemp("data")
    for seed, (width, height) in enumerate([(1288, 728), (700, 500), (1120, 950)]):
        size = (width // 8, height // 8) if REHEARSING else (width, height)
        picture(folder / f"{seed}.png", size, seed=seed)
    answer = "A red disc lies on a bright and noisy ground, and it fills more than half of the width. "
    records = [
        chat("<image>What is this?", answer, images=["0.png"]),
        chat("Say something.", answer.upper()),
        chat(
            "<image>and<image>How do they differ?",
            answer[::-1],
            "And?",
            "0123456789",
            images=["1.png", "2.png"],
        ),
    ]
    return write_records(folder / "train.jsonl", records)


@pytest.fixture(scope="module", params=["qwen2-vl-2b", "qwen2.5-vl-3b", "qwen3-vl-2b", "mplug-owl-7b"])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    preset = request.param.rsplit("-", 1)[0] + "-tiny" if REHEARSING else request.param
    run(TRAIN, "init", preset=preset, output_dir=folder, **DEPTH)
    config = json.loads((folder / "config.json").read_text())
    if "visual_abstractor_config" in config:
        config["visual_abstractor_config"]["attention_probs_dropout_prob"] = 0
        (folder / "config.json").write_text(json.dumps(config))
    yield folder
    shutil.rmtree(folder)


def pytorch_step(model, samples, dtype):
    """Only the weights change their type: rotary frequencies stay float32, as from_pretrained leaves them."""
    model.zero_grad()
    for tensor in model.parameters():
        tensor.data = tensor.data.to(dtype)
    return reference.backward(model, samples), reference.gradients(model)


def check(name, ours, model, samples):
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    exact_loss, exact = pytorch_step(model.to(DEVICE), samples, torch.float32)
    rounded_loss, rounded = pytorch_step(model, samples, torch.bfloat16)
    assert sorted(ours[1]) == sorted(exact)

    rows = []
    for key, tensor in exact.items():
        norm = tensor.norm().item()
        our_distance, their_distance = (
            (g[key].to(DEVICE) - tensor).norm().item() for g in (ours[1], rounded)
        )
        assert our_distance < float("inf"), key
        rows.append((our_distance / max(their_distance, 1e-30), our_distance / max(norm, 1e-30), key))
    rows.sort(reverse=True)
    print(f"\n{name}: loss {ours[0]:.5f}, float32 {exact_loss:.5f}, PyTorch's bf16 {rounded_loss:.5f}")
    print(f"  median ratio {rows[len(rows) // 2][0]:.2f} over {len(rows)} tensors; the worst:")
    for ratio, distance, key in rows[:5]:
        print(f"  {ratio:5.2f}  (relative distance {distance:.1e})  {key}")
    assert ours[0] == pytest.approx(exact_loss, rel=2**-8)
    assert rows[0][0] <= 2


PATHS = {
    "all": {},
    "lora": {},
    "recomputed": {"recomputation": 4},
    "bf16_state": {"state_precision": "bf16"},
    "deterministic": {"full_determinism": True},
    "sm80_attention": {"env": {"VLTUNE_ATTENTION": "sm80"}},
}


@pytest.mark.parametrize("tuning", PATHS)
def test_gradients(tuning, folder, data, tmp_path, request):
    import torch

    model, flags = reference.load(folder), dict(PATHS[tuning])
    if tuning == "lora":
        flags["adapter"] = tmp_path / "adapter"
        model = reference.with_adapter(model, flags["adapter"], r=16, target_modules=reference.PROJECTIONS)
    try:
        ours = reference.our_step(folder, data, tmp_path / "out", device=DEVICE, **flags)
        check(request.node.callspec.id, ours, model, reference.dump(folder, data, tmp_path / "dump"))
    finally:
        del model
        torch.cuda.empty_cache()
        shutil.rmtree(tmp_path)
