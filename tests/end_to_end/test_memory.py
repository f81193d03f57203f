"""The ways to train in less memory change no result that they need not change."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.programs import train
from support.runs import Job, assert_identical, random_model, shared_data


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Its tower's MLP is padded."""
    model = random_model(tmp_path_factory.mktemp("model"), decoder_layers=1, tower_layers=1)
    common = dict(model_name_or_path=model, data_path=shared_data(count=6), max_steps=2, max_pixels=4096)
    return lambda folder, **flags: Job(folder, **common | flags)


def plan(**flags):
    return json.loads(train(dry_run=True, device=None, **flags).stdout)


def state_of(checkpoint):
    """Each array of each tensor, joined from the ranks' shards."""
    runs = {}
    for path in checkpoint.glob("state/*.safetensors"):
        for name, values in load_file(path).items():
            key, first = name.split("@")
            runs.setdefault(key, {})[int(first)] = values
    return {key: np.concatenate([parts[first] for first in sorted(parts)]) for key, parts in runs.items()}


@pytest.mark.parametrize(
    "flags", [{}, dict(lora_enable=True, vision_lora=True, lora_rank=33)], ids=["full", "lora"]
)
def test_8_bit_state_resumes_exactly_and_passes_through_any_layout(flags, job, tmp_path):
    flags = dict(optim="adamw_8bit", save_steps=1, **flags)
    whole = job(tmp_path / "whole", **flags).run()
    assert "with 8-bit moments" in whole.log
    flags["resume_from_checkpoint"] = whole.folder / "checkpoint-1"
    wanted = state_of(whole.folder / "checkpoint-2")
    assert {values.dtype.name for key, values in wanted.items() if "codes/" in key} == {"uint8"}
    resumed = job(
        tmp_path / "resumed", **flags | dict(optim="paged_adamw_8bit", offload_optimizer=True)
    ).run()
    assert_identical(state_of(resumed.folder / "checkpoint-2"), wanted)

    # Other ranks sum the gradient in another order, so a few codes fall the other way.
    for stage in (0, 3):
        sharded = job(tmp_path / str(stage), **flags, zero_stage=stage, per_device_train_batch_size=2)
        found = state_of(sharded.run_ranks(2).folder / "checkpoint-2")
        assert found.keys() == wanted.keys()
        for key in found:
            if "codes/" in key:
                assert np.mean(found[key] != wanted[key]) < 0.005, key
            elif "scales/" in key:
                np.testing.assert_allclose(found[key], wanted[key], rtol=1e-3, err_msg=key)
    flags["resume_from_checkpoint"] = sharded.folder / "checkpoint-2"
    last = dict(max_steps=3, allow_changes=True)
    job(tmp_path / "alone", **flags | last).run()

    plain = job(tmp_path / "plain", **flags | dict(optim="adamw_torch"))
    assert "optim is adamw_8bit there but adamw_torch now" in plain.run(status=1).log
    assert "cannot change --optim" in plain.run(status=1, **last).log


def test_the_plan_counts_8_bit_moments():
    """Of the matrices in the decoder's layers; the tied embedding keeps plain moments."""
    flags = dict(preset="qwen2-vl-2b", freeze_vision_tower=True, freeze_merger=True)
    saved = plan(**flags)["total_bytes"] - plan(**flags, optim="adamw_8bit")["total_bytes"]
    assert saved == pytest.approx(28 * 1536 * (2 * 1536 + 2 * 256 + 3 * 8960) * (6 - 8 / 256), rel=1e-4)


def test_an_embedding_in_host_memory_changes_nothing(job, tmp_path):
    model = tmp_path / "model"
    train("init", preset="mplug-owl-tiny", output_dir=model, device=None)  # whose tables are not tied
    flags = dict(model_name_or_path=model, lora_enable=True, lora_target_modules="embed_tokens,q_proj")
    flags |= dict(max_pixels=None, per_device_train_batch_size=1)
    moved = job(tmp_path / "moved", **flags, offload_embedding="always").run_ranks(2)
    kept = job(tmp_path / "kept", **flags).run_ranks(2)
    assert "the frozen embedding" in moved.log and "the frozen embedding" not in kept.log
    assert_identical(moved.weights(), kept.weights())


def test_7b_qlora_in_8_gib_keeps_its_packs_large():
    flags = dict(preset="qwen2-vl-7b", lora_enable=True, vision_lora=True, bits=4, model_max_length=288)
    small = plan(**flags, memory_limit_gib=8)
    assert (small["pack_tokens"], small["host_bytes"]) == (4 * 288, 152064 * 3584 * 2)
    assert plan(**flags, memory_limit_gib=8, quantize_vision_tower=True)["pack_tokens"] == 8 * 288
    kept = plan(**flags, memory_limit_gib=8, offload_embedding="never")
    assert (kept["pack_tokens"], kept["host_bytes"]) == (2 * 288, 0)
    assert plan(**flags, memory_limit_gib=24)["host_bytes"] == 0
