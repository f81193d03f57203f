"""What saves time or memory on a GPU, and must change nothing but rounding."""

import pytest
from support import reference
from support.gpu import DEVICE, MARKS, REHEARSING
from support.programs import train

pytestmark = [*MARKS, pytest.mark.reference]


def model_of(preset, tmp_path):
    train("init", preset=preset, output_dir=tmp_path / "model", decoder_layers=3, tower_layers=3, device=None)
    return tmp_path / "model"


def test_stored_features_give_the_gradients_of_computed_ones(data, tmp_path):
    """In one pack, the tower sees the same batch with and without the cache."""
    model = model_of("qwen3-vl-tiny" if REHEARSING else "qwen3-vl-2b", tmp_path)
    flags = dict(device=DEVICE, lora_enable=True)
    plain = reference.our_step(model, data, tmp_path / "plain", **flags)
    flags["feature_cache"] = tmp_path / "cache"
    cold = reference.our_step(model, data, tmp_path / "cold", **flags)
    written = {path: path.stat() for path in tmp_path.glob("cache/*/*.features")}
    warm = reference.our_step(model, data, tmp_path / "warm", **flags)
    assert len(written) == 3
    assert all(
        p.stat().st_ino == s.st_ino and p.stat().st_mtime_ns > s.st_mtime_ns for p, s in written.items()
    )
    for loss, gradients in (cold, warm):
        assert loss == pytest.approx(plain[0], rel=1e-3)
        reference.assert_close(gradients, plain[1], 0.03)


def test_an_embedding_in_host_memory_gives_the_same_bits(data, tmp_path):
    model = model_of("mplug-owl-tiny" if REHEARSING else "qwen2-vl-7b", tmp_path)
    flags = dict(device=DEVICE, lora_enable=True, vision_lora=True, full_determinism=True)
    kept, moved = (
        reference.our_step(model, data, tmp_path / choice, offload_embedding=choice, **flags)
        for choice in ("never", "always")
    )
    assert moved[0] == kept[0]
    reference.assert_close(moved[1], kept[1], 0)
