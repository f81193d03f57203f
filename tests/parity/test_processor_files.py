"""Each key of the processor files gives transformers' pixels, or an error that names the file and the key."""

import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file
from support import data
from support.checkpoints import checkpoint
from support.programs import prep, train

pytestmark = pytest.mark.reference

IMAGE, VIDEO, NESTED = "preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"
ABSENT = object()
WITHOUT_EFFECT = dict(
    do_center_crop=True,
    crop_size={"height": 32, "width": 32},
    do_pad=True,
    do_convert_rgb=False,
    default_to_square=True,
    data_format="channels_last",
)


def edited(folder, family, part, **keys):
    """A copy of the checkpoint. `part` is a file as on the hub, or an entry of transformers 5's one file."""
    published = part.endswith(".json")
    model = shutil.copytree(
        checkpoint(family, published=True) if published else checkpoint(family), folder / "model"
    )
    file = model / (part if published else NESTED)
    content = json.loads(file.read_text())
    settings = content if published else content[part]
    settings.update(keys)
    for key in [key for key in keys if keys[key] is ABSENT]:
        del settings[key]
    file.write_text(json.dumps(content))
    return model


def pictures(folder, *sizes):
    files = [data.picture(folder / f"{i}.png", size) for i, size in enumerate(sizes)]
    record = data.chat("<image>" * len(files), "Discs.", images=[file.name for file in files])
    return data.write_records(folder / "pictures.jsonl", [record]), [Image.open(file) for file in files]


def video(folder, size=(320, 192), **wishes):
    data.clip(folder / "a.mp4", 30, 10, size)
    record = data.chat([{"type": "video", "video": "a.mp4", **wishes}], "Grey.")
    return data.write_records(folder / "video.jsonl", [record])


def dump(model, path, **flags):
    prep("dump", model_name_or_path=model, data_path=path, output_dir=path.parent / "dump", **flags)
    return load_file(path.parent / "dump/0.safetensors")


def refusal(model, path):
    done = prep("check", model_name_or_path=model, data_path=path, status=1)
    return done.stdout + done.stderr


def assert_same_pictures(sample, model, images):
    import transformers

    wanted = transformers.Qwen2VLImageProcessorPil.from_pretrained(model)(images, return_tensors="np")
    np.testing.assert_array_equal(sample["image_grid_thw"], wanted["image_grid_thw"])
    np.testing.assert_array_equal(sample["pixel_values"], wanted["pixel_values"])


@pytest.mark.parametrize(
    "family, part, keys",
    [
        ("qwen2-vl", IMAGE, dict(do_resize=False)),
        ("qwen2.5-vl", "image_processor", dict(do_resize=False)),
        ("qwen3-vl", IMAGE, dict(do_resize=False, size={"height": 64, "width": 64})),
        ("qwen2-vl", IMAGE, dict(do_normalize=False)),
        ("qwen2-vl", IMAGE, dict(do_normalize=None, do_resize=None)),
        ("qwen2-vl", IMAGE, dict(image_mean=0.25, image_std=[0.2, 0.3, 0.4])),
        ("qwen3-vl", IMAGE, dict(image_mean=ABSENT, image_std=ABSENT)),
        ("qwen2-vl", IMAGE, WITHOUT_EFFECT),
    ],
)
def test_keys_for_pictures_that_are_honoured(family, part, keys, tmp_path):
    """One picture is below the limits, and one above."""
    side = 32 if family == "qwen3-vl" else 28
    model = edited(tmp_path, family, part, **keys)
    path, images = pictures(tmp_path, (side, 2 * side), (9 * side, 7 * side))
    assert_same_pictures(dump(model, path), model, images)


@pytest.mark.parametrize(
    "keys",
    [
        dict(do_resize=False),
        dict(do_rescale=False),
        dict(rescale_factor=0.5),
        dict(resample=2),
        dict(size=224),
    ],
    ids=str,
)
def test_keys_for_pictures_that_are_refused(keys, tmp_path):
    model = edited(tmp_path, "qwen2-vl", "image_processor", **keys)
    assert f"{NESTED}: {next(iter(keys))} " in refusal(model, pictures(tmp_path, (90, 56))[0])


def test_a_scripts_own_resize_stays_without_the_processors(tmp_path):
    model = edited(tmp_path, "qwen2-vl", IMAGE, do_resize=False)
    path, [image] = pictures(tmp_path, (250, 200))
    for rule, flags in [("aguvis", {}), ("qwen-vl-cls", {"max_pixels": 100_000})]:
        assert_same_pictures(dump(model, path, pixel_rule=rule, **flags), model, [image.resize((252, 196))])


def test_limits_from_flags_resize_and_the_output_does_too(tmp_path):
    model = edited(tmp_path, "qwen2-vl", IMAGE, do_resize=False)
    path, images = pictures(tmp_path, (250, 200))
    train(model_name_or_path=model, data_path=path, output_dir=tmp_path / "out", max_steps=1, max_pixels=9000)
    assert_same_pictures(dump(model, path, max_pixels=9000), tmp_path / "out", images)


def test_an_edit_renews_the_index_and_leaves_a_checkpoint_usable(tmp_path):
    model = edited(tmp_path, "qwen2-vl", IMAGE)
    flags = dict(model_name_or_path=model, data_path=pictures(tmp_path, (252, 196))[0], max_steps=2)
    before = train(**flags, output_dir=tmp_path / "before", save_steps=1).stderr
    (model / IMAGE).write_text(json.dumps({**json.loads((model / IMAGE).read_text()), "do_resize": False}))
    flags["resume_from_checkpoint"] = tmp_path / "before/checkpoint-1"
    assert "--allow_changes" in train(**flags, output_dir=tmp_path / "after", status=1).stderr
    after = train(**flags, output_dir=tmp_path / "after", allow_changes=True).stderr
    largest = [int(re.search(r"largest (\d+)", said)[1]) for said in (before, after)]
    assert largest[1] - largest[0] == 9 * 7 - 6 * 4 and "Resuming" in after


@pytest.mark.parametrize(
    "keys, flags",
    [
        (dict(do_resize=False, resample=2), {}),
        (dict(cap_pixels_per_frame=True, max_video_tokens=6), {}),
        (dict(cap_pixels_per_frame=True, max_video_tokens=2), {}),
        (dict(cap_pixels_per_frame=True), {}),
        (dict(fps=4), dict(fps=4)),
        (dict(max_frames=4), dict(max_frames=4)),
        (dict(min_frames=8), dict(min_frames=8)),
        (dict(do_sample_frames=False), dict(fps=10)),
        (dict(num_frames=None, image_mean=ABSENT, **WITHOUT_EFFECT), {}),
    ],
)
def test_keys_for_video_that_are_honoured(keys, flags, tmp_path):
    import av
    import transformers

    model = edited(tmp_path, "qwen3-vl", VIDEO, **keys)
    sample = dump(model, video(tmp_path), **flags)
    with av.open(tmp_path / "a.mp4") as container:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
    processor = transformers.AutoVideoProcessor.from_pretrained(model)
    wanted = processor([frames], video_metadata=[{"total_num_frames": 30, "fps": 10}], return_tensors="np")
    np.testing.assert_array_equal(sample["video_grid_thw"], wanted["video_grid_thw"])
    # Within two levels: the two decoders may round colours apart.
    assert np.abs(sample["pixel_values_videos"] - wanted["pixel_values_videos"]).max() < 2.1 / 255 / 0.5


@pytest.mark.parametrize(
    "family, keys",
    [
        ("qwen2-vl", dict(image_mean=[0.5, 0.5, 0.5])),
        ("qwen2-vl", dict(do_rescale=False)),
        ("qwen2-vl", dict(resample=2)),
        ("qwen2.5-vl", dict(image_std=0.5)),
        ("qwen2.5-vl", dict(do_sample_frames=True)),
        ("qwen2.5-vl", dict(num_frames=6, do_sample_frames=True)),
        ("qwen3-vl", dict(do_normalize=False)),
        ("qwen3-vl", dict(rescale_factor=1)),
        ("qwen3-vl", dict(do_resize=False)),
        ("qwen3-vl", dict(size={"height": 64, "width": 64})),
        ("qwen3-vl", dict(max_pixels=8192)),
        ("qwen3-vl", dict(do_sample_frames=False)),
        ("qwen3-vl", dict(fps=4)),
        ("qwen3-vl", dict(fps=None)),
        ("qwen3-vl", dict(min_frames=8)),
        ("qwen3-vl", dict(max_frames=4)),
    ],
    ids=str,
)
def test_keys_for_video_are_refused_only_with_video(family, keys, tmp_path):
    model = edited(tmp_path, family, "video_processor", **keys)
    assert f"{NESTED}: {next(iter(keys))} " in refusal(model, video(tmp_path, (84, 56)))
    path, images = pictures(tmp_path, (90, 60))
    assert_same_pictures(dump(model, path), model, images)


def test_a_flag_or_a_record_overrides_the_files_choice_of_frames(tmp_path):
    model = edited(tmp_path, "qwen3-vl", VIDEO, fps=4)
    assert dump(model, video(tmp_path, fps=2))["video_grid_thw"][0, 0] == 3
    path = video(tmp_path)
    flags = dict(model_name_or_path=model, data_path=path, max_steps=1, on_bad_record="skip")
    train(**flags, output_dir=tmp_path / "out", fps=2)
    assert f"{VIDEO}: fps " in train(**flags, output_dir=tmp_path / "again", status=1).stderr


def test_the_trainer_refuses_other_colours_for_cached_video(tmp_path):
    prep("cache", model_name_or_path=checkpoint(), data_path=video(tmp_path), lmdb=tmp_path / "cache")
    model = edited(tmp_path, "qwen2-vl", "video_processor", image_std=0.5)
    done = train(model_name_or_path=model, lmdb=tmp_path / "cache", output_dir=tmp_path / "out", status=1)
    assert f"{NESTED}: image_std " in done.stderr
