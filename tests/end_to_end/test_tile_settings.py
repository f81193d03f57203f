"""The settings of a model that sees tiles: in `show`, with augmentation, on hosts, and misused."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image
from support.data import chat, chat_data, clip, write_records
from support.hosts import Processes
from support.inspecting import on, refusal, seen, tiny_model
from support.media import needs_ffmpeg, noise, saved
from support.programs import prep, train

PIXELS = noise(50, 100)


@pytest.fixture
def model():
    return {"model_name_or_path": tiny_model("smolvlm")}


@pytest.fixture
def path(tmp_path):
    saved(tmp_path / "a.png", PIXELS)
    return write_records(tmp_path / "a.jsonl", [chat("<image>?", "Noise.", images=["a.png"])] * 8)


def lanczos(pixels, height, width):
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.LANCZOS))


def test_show_and_check_say_how_a_picture_is_cut(model, path):
    assert (
        "100x50, seen at 128x64 as 2 tiles and then whole, each at 64x64" in on("show", path, **model).stdout
    )
    left, right, whole = seen(path, **model)
    assert_array_equal(np.hstack([left, right]), lanczos(PIXELS, 64, 128))
    assert_array_equal(whole, lanczos(lanczos(PIXELS, 64, 128), 64, 64))
    done = on("check", path, **model, longest_edge=70, do_image_splitting=False)
    assert "longest edge 70, from --longest_edge; one tile each" in done.stdout + done.stderr


def test_the_whole_picture_is_augmented_before_it_is_cut(model, path):
    plain, flipped = lanczos(lanczos(PIXELS, 40, 80), 64, 128), set()
    for record in range(8):
        canvas = np.hstack(seen(path, record, **model, random_flip=True, longest_edge=80)[:2])
        flipped.add((canvas != plain).any())
        assert (canvas == plain).all() or (canvas == plain[:, ::-1]).all()
    assert flipped == {False, True}
    *tiles, whole = seen(path, **model, random_crop=0.3, rand_augment=True)
    assert (np.hstack(tiles) != lanczos(PIXELS, 64, 128)).mean() > 0.5
    assert_array_equal(whole, lanczos(np.hstack(tiles), 64, 64))


@needs_ffmpeg
def test_a_host_with_a_cache_trains_as_the_files_do_and_passes_its_settings_on(tmp_path):
    model = {"model_name_or_path": tiny_model("smolvlm2")}
    clip(tmp_path / "a.mp4")
    clips = write_records(tmp_path / "clips.jsonl", [chat("<video>?", "Grey.", videos=["a.mp4"])])
    flags = {"data_path": [chat_data(tmp_path, 4), clips], "longest_edge": 100, "fps": 1.5}
    train(**model, **flags, output_dir=tmp_path / "direct", max_steps=1)
    prep("cache", **model, **flags, lmdb=tmp_path / "cache")
    with Processes() as processes:
        hosted = {**model, "prep": processes.host(lmdb=tmp_path / "cache").address, "max_steps": 1}
        train(**hosted, output_dir=tmp_path / "hosted", do_image_splitting=True, max_frames=64, fps=1.5)
        for flag, value in {"do_image_splitting": False, "longest_edge": 180, "fps": 2}.items():
            done = train(**hosted, **{flag: value}, output_dir=tmp_path / "other", status=1)
            assert f"{flag} is " in done.stderr
    weights = [(tmp_path / name / "model.safetensors").read_bytes() for name in ["direct", "hosted"]]
    assert weights[0] == weights[1]
    pictures = json.loads((tmp_path / "hosted/preprocessor_config.json").read_text())
    video = json.loads((tmp_path / "hosted/video_preprocessor_config.json").read_text())
    assert pictures["size"] == {"longest_edge": 100} and video["video_sampling"]["fps"] == 1.5


def test_settings_of_the_other_kind_of_model_are_refused(model, path, tmp_path):
    assert "--max_pixels does not apply" in refusal(path, 2, **model, max_pixels=50000)
    assert "--longest_edge is for models that see tiles" in refusal(path, 2, longest_edge=512)
    assert "does not suit" in refusal(path, 2, model_name_or_path=tiny_model("mplug-owl"), pixel_rule="tiles")
    sized = chat("<image>?", "No.", images=[{"image": "a.png", "max_pixels": 5000}])
    assert "takes no sizes from a record" in refusal(write_records(tmp_path / "b.jsonl", [sized]), **model)
    frames = chat("<video>?", "No.", videos=[["a.png", "a.png"]])
    assert "takes no video" in refusal(write_records(tmp_path / "c.jsonl", [frames]), **model)
