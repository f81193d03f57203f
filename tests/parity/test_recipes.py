"""Each recipe's samples against those that its project's own dataset code gave for the same records.

The fixtures hold that code's values, at the commits that docs/recipes.md names and with Qwen's real
vocabulary. Pictures are kept as a hash of their 8-bit levels, and video as every STRIDE-th level.
"""

import hashlib
import json
import shutil

import numpy as np
import pytest
from support.checkpoints import real_vocabulary
from support.inspecting import dumped, tiny_model
from support.recipes import FIXTURES, PROJECTS

STRIDE = 499
MEAN, DEVIATION = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
STREAMS = {"data_path": "streams/train_s12w24_with_seeks.jsonl", "text_sink": 9, "text_sliding_window": 20}
VIDEO = {"DATASET_PATH": "streams", "VIDEO_MIN_PIXELS": "6272", "VIDEO_MAX_PIXELS": "19267584"}
IMAGES = {"data_path": "data/train.json", "image_folder": "data/images", "video_min_pixels": 6272}

# Each has a recipe, a family and flags.
CASES = {
    "aguvis": ("aguvis", "qwen2-vl", {"data_path": "data/stage1.yaml", "image_folder": "data/aguvis/images"}),
    "streaming": ("streaming-vlm", "qwen2.5-vl", {**STREAMS, "env": VIDEO}),
    "streaming-chunks": (
        "streaming-vlm",
        "qwen2.5-vl",
        {
            **STREAMS,
            "initial_fps_frames": 4,
            "streaming_fps_frames": 2,
            "env": {**VIDEO, "QWENVL_FPS": "3", "FPS_MAX_FRAMES": "8"},
        },
    ),
    "finetune": ("qwen-vl-finetune", "qwen2.5-vl", {**IMAGES, "image_max_pixels": 25088, "fps": 1}),
    "finetune-resized": (
        "qwen-vl-finetune",
        "qwen2.5-vl",
        {**IMAGES, "nframes": 4}
        | {
            f"{kind}_resized_{side}": size
            for kind in ("image", "video")
            for side, size in [("width", 100), ("height", 50)]
        },
    ),
    "cls": (
        "qwen-vl-cls",
        "qwen2.5-vl",
        {**IMAGES, "image_max_pixels": 3136, "image_min_pixels": 784, "fps": 2},
    ),
    "olmocr": ("olmocr", "qwen2-vl", {"data_path": "train/requests/*", "results_path": "train/results/*"}),
    "mplug-owl": ("mplug-owl", "mplug-owl", {"data_path": "dev.jsonl", "seq-length": 70}),
}
KEPT = {"aguvis": [0, 1, 2, 5, 6], "olmocr": [0, 3]}  # the records that these projects train on


def with_real_vocabulary(family, folder, tokenizer):
    """vltune-prep reads no weights, so only the files that describe the tokens change."""
    shutil.copytree(tiny_model(family), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    shutil.copy(tokenizer, folder / "tokenizer.json")
    config = json.loads((folder / "config.json").read_text())
    shift = 151655 - config["image_token_id"]
    for part in (config, config.get("text_config", {})):
        part |= {
            key: part[key] + shift for key in part if key.endswith("_token_id") and part[key] is not None
        }
        part |= {"vocab_size": 152064} if "vocab_size" in part else {}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").unlink(missing_ok=True)
    limits = json.loads((folder / "preprocessor_config.json").read_text())
    limits = {key: limits[key] for key in limits.keys() - {"size"}} | {
        "min_pixels": 3136,
        "max_pixels": 12845056,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(limits))
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tokenizer = folder / "tokenizer.json"
    real_vocabulary().save(str(tokenizer), pretty=False)
    qwens = {
        name: with_real_vocabulary(name, folder / name, tokenizer) for name in ("qwen2-vl", "qwen2.5-vl")
    }
    return qwens | {"mplug-owl": tiny_model("mplug-owl")}


def levels(values):
    """The 8-bit values behind normalised patches or pictures, which have their channels first."""
    channels = np.asarray(values, np.float64).reshape(len(values), 3, -1)
    return np.rint(255 * (channels * np.c_[DEVIATION] + np.c_[MEAN])).astype(np.uint8).ravel()


def digest(values):
    return np.frombuffer(hashlib.sha256(levels(values).tobytes()).digest(), np.uint8)


@pytest.mark.reference
@pytest.mark.parametrize("case", CASES)
def test_samples_equal_the_projects_own(case, models, tmp_path):
    recipe, family, flags = CASES[case]
    PROJECTS[recipe](tmp_path)
    samples = dumped(None, recipe=recipe, model_name_or_path=models[family], cwd=tmp_path, **flags)
    expected = np.load(FIXTURES / f"{case}.npz")
    records = KEPT.get(case, sorted(samples))
    assert len(records) == len({name.split("/")[0] for name in expected})
    for name, wanted in expected.items():
        number, key = name.split("/")
        ours = samples[records[int(number)]][key]
        if key == "pixel_values_videos":
            assert np.abs(levels(ours)[::STRIDE].astype(int) - wanted).mean() < 2, name
        elif key == "pixel_values":
            assert np.array_equal(digest(ours), wanted), name
        elif ours.dtype == np.float32:
            np.testing.assert_allclose(ours, wanted, rtol=1e-6, err_msg=name)
        else:
            np.testing.assert_array_equal(ours, wanted, err_msg=name)
