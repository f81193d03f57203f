"""Random models at the published widths, and data that fills their tiles."""

import json
import shutil

import numpy as np
import pytest
from support.data import chat, picture, write_records
from support.gpu import PRESETS, REHEARSING, depth_of
from support.programs import TRAIN, run


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Over 3,000 tokens for a Qwen model: enough for the matmuls to take their fast paths."""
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


def spread_decays(folder):
    """Gives DeltaNet's heads decays from hardly any to nearly all of the state at each token."""
    for path in folder.glob("*.safetensors"):
        with path.open("r+b") as file:
            size = int.from_bytes(file.read(8), "little")
            for name, entry in json.loads(file.read(size)).items():
                if name.endswith("A_log"):
                    values = np.linspace(-7, 4, entry["shape"][0], dtype=np.float32)
                    file.seek(8 + size + entry["data_offsets"][0])
                    file.write(
                        (values if entry["dtype"] == "F32" else values.view(np.uint16)[1::2]).tobytes()
                    )


@pytest.fixture(scope="module", params=PRESETS)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    preset = f"{PRESETS[request.param]}-tiny" if REHEARSING else request.param
    run(TRAIN, "init", preset=preset, output_dir=folder, **depth_of(request.param))
    spread_decays(folder)
    config = json.loads((folder / "config.json").read_text())
    if "visual_abstractor_config" in config:
        config["visual_abstractor_config"]["attention_probs_dropout_prob"] = 0
        (folder / "config.json").write_text(json.dumps(config))
    yield folder
    shutil.rmtree(folder)
