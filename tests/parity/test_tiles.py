"""The tokens and tiles of SmolVLM and SmolVLM2, against transformers' processors with the Pillow back end."""

import functools
import json
import random
import shutil

import av
import numpy as np
import pytest
from PIL import Image
from support import data
from support.inspecting import dumped, tiny_model
from support.media import needs_ffmpeg, noise, saved, scene, write_video

pytestmark = pytest.mark.reference


@functools.cache
def processor_of(folder):
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(folder)
    name = type(processor).__name__.replace("Processor", "ImageProcessorPil")
    processor.image_processor = getattr(transformers, name).from_pretrained(folder)
    return processor


def chat_text(processor, *parts):
    """The text of a question that is made of these parts, and of the answer "Yes."."""
    content = [{"type": p} if p in ("image", "video") else {"type": "text", "text": p} for p in parts]
    answer = {"role": "assistant", "content": [{"type": "text", "text": "Yes."}]}
    return processor.apply_chat_template([{"role": "user", "content": content}, answer], tokenize=False)


def assert_tokens(processor, sample, batch):
    assert processor.decode(sample["input_ids"]) == processor.decode(batch["input_ids"][0])
    assert list(sample["input_ids"]) == list(batch["input_ids"][0])
    assert processor.decode(sample["labels"][sample["labels"] >= 0]) == " Yes.<end_of_utterance>\n"
    assert (sample["position_ids"] == np.arange(len(sample["input_ids"]))).all()


def assert_pictures_match(model, folder, sizes, flags, **settings):
    processor = processor_of(model)
    files = [saved(folder / f"{i}.png", noise(*size, seed=i)) for i, size in enumerate(sizes)]
    groups = [[file] for file in files] + [files[:3]]
    records = [data.chat("<image>" * len(g) + "\nIs it?", "Yes.", images=[f.name for f in g]) for g in groups]
    samples = dumped(data.write_records(folder / "a.jsonl", records), model_name_or_path=model, **flags)
    for number, group in enumerate(groups):
        text = chat_text(processor, *["image"] * len(group), "\nIs it?")
        batch = processor(text=[text], images=[[Image.open(file) for file in group]], **settings)
        assert_tokens(processor, samples[number], batch)
        np.testing.assert_array_equal(samples[number]["pixel_values"], batch["pixel_values"][0])


def edited(folder, family, **settings):
    model = shutil.copytree(tiny_model(family), folder / "model")
    file = model / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return model


RANDOM = random.Random(0)
SIZES = [(1, 1), (64, 64), (1, 700), (333, 2), (128, 65), (90, 180), (129, 128), (49, 98)]
SIZES += [(RANDOM.randint(3, 400), RANDOM.randint(3, 400)) for _ in range(10)]


@pytest.mark.parametrize("family", ["smolvlm", "smolvlm2"])
@pytest.mark.parametrize("edge, split", [(None, None), (None, False), (33, None), (201, True)])
def test_pictures(family, edge, split, tmp_path):
    settings = {"size": edge and {"longest_edge": edge}, "do_image_splitting": split}
    given = {key: value for key, value in settings.items() if value is not None}
    flags = {"longest_edge": edge, "do_image_splitting": split}
    assert_pictures_match(tiny_model(family), tmp_path, SIZES, flags, **given)


def test_more_tiles_a_side_than_there_are_marks(tmp_path):
    sizes, flags = [(50, 50), (20, 90), (90, 20)], {"longest_edge": 450}
    assert_pictures_match(tiny_model("smolvlm"), tmp_path, sizes, flags, size=flags)


@pytest.mark.parametrize(
    "settings",
    [{"do_resize": False}, {"do_image_splitting": False}, {"size": {"longest_edge": 5001}}],
    ids=str,
)
def test_settings_in_the_checkpoint(settings, tmp_path):
    model = edited(tmp_path, "smolvlm", **settings)
    assert_pictures_match(model, tmp_path, [(3, 401), (300, 7), (2, 130)], {})


def test_a_tokenizer_without_marks_spells_them_out(tmp_path):
    """As that of Idefics3-8B."""
    model = edited(tmp_path, "smolvlm")
    file = model / "tokenizer.json"
    file.write_text(file.read_text().replace("<row_", "<unused_").replace("<global-img>", "<unused>"))
    assert_pictures_match(model, tmp_path, SIZES[:5], {})


def assert_clip_matches(sample, frames, metadata):
    """transformers' video processor has no Pillow back end, so its pixels are compared on average, and
    those of the Pillow processor exactly."""
    processor = processor_of(tiny_model("smolvlm2"))
    text = chat_text(processor, "Look ", "video", "\nIs it?")
    batch = processor(
        text=[text], videos=[[np.stack(frames)]], video_metadata=[metadata], return_tensors="pt"
    )
    assert_tokens(processor, sample, batch)
    assert abs(sample["pixel_values"] - batch["pixel_values"][0].numpy()).mean() < 0.01
    tiles = processor.image_processor([[Image.fromarray(f) for f in frames]], do_image_splitting=False)
    np.testing.assert_array_equal(sample["pixel_values"], tiles["pixel_values"][0])


@needs_ffmpeg
@pytest.mark.parametrize(
    "count, rate, fps, most",
    [(1, 25, None, None), (25, 10, None, None), (35, 10, None, None), (9, 3, 8, None), (140, 2, None, 21),
     (100, 7, 2, 5), (103, 1, None, 101)],
)  # fmt: skip
def test_video(count, rate, fps, most, tmp_path):
    from transformers.video_utils import VideoMetadata

    file = write_video(tmp_path / "a.mp4", count, rate=rate, options={"preset": "ultrafast"})
    path = data.write_records(
        tmp_path / "a.jsonl", [data.chat("Look <video>\nIs it?", "Yes.", video="a.mp4")]
    )
    sample = dumped(path, model_name_or_path=tiny_model("smolvlm2"), fps=fps, max_frames=most)[0]

    metadata = VideoMetadata(count, rate, duration=count / rate)
    sampler = processor_of(tiny_model("smolvlm2")).video_processor
    metadata.frames_indices = sampler.sample_frames(metadata, num_frames=most, fps=fps)
    with av.open(file) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert_clip_matches(sample, [frames[i] for i in metadata.frames_indices], metadata)


@pytest.mark.parametrize("fps", [0.5, 2**-13])
def test_a_list_of_frames(fps, tmp_path):
    from transformers.video_utils import VideoMetadata

    frames = [scene(40, 70, seed=i) for i in range(23)]
    names = [saved(tmp_path / f"{i}.png", frame).name for i, frame in enumerate(frames)]
    path = data.write_records(
        tmp_path / "a.jsonl", [data.chat("Look <video>\nIs it?", "Yes.", videos=[names])]
    )
    sample = dumped(path, model_name_or_path=tiny_model("smolvlm2"), fps=fps)[0]
    assert_clip_matches(sample, frames, VideoMetadata(23, fps, frames_indices=list(range(23))))
