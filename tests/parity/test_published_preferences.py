"""DPO changes how the published SmolVLM-256M answers about pictures that it was not trained on.

It takes over a CPU-minute, and so runs only with VLTUNE_LEARN=1. `pytest -s` shows the answers.
"""

import json
import os

import pytest
from huggingface_hub import snapshot_download  # before conftest.py hides the cache, so that it fetches once
from PIL import Image, ImageDraw
from support.data import write_records
from support.programs import train

pytestmark = [
    pytest.mark.reference,
    pytest.mark.skipif(not os.environ.get("VLTUNE_LEARN"), reason="VLTUNE_LEARN is not set"),
]
TRAINED, HELD_OUT = ["red", "green", "blue", "black"], ["yellow", "purple", "orange"]


def pairs(folder, name, colours):
    """A whole sentence is preferred to the bare word."""
    records = []
    for number, colour in enumerate(colours):
        image = Image.new("RGB", (512, 512), "white")
        ImageDraw.Draw(image).circle((220 + 25 * number, 256), 170 - 15 * number, colour)
        image.save(folder / f"{colour}.png")
        answers = dict(chosen=f"The circle is {colour}.", rejected=f"{colour.title()}.")
        records.append(dict(question="What color is the circle?", image=f"{colour}.png", **answers))
    return write_records(folder / f"{name}.jsonl", records)


def test_held_out_answers_become_sentences(tmp_path):
    patterns = ["*.json", "*.txt", "*.jinja", "model.safetensors"]
    model = snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=patterns)
    common = dict(model_name_or_path=model, task="dpo", do_image_splitting=False, threads=1)
    held_out = pairs(tmp_path, "held_out", HELD_OUT)

    def count_preferred(**flags):
        lines = train("predict", data_path=held_out, max_new_tokens=10, **common, **flags).stdout.splitlines()
        answers = [json.loads(line)["prediction"].strip() for line in lines]
        print(answers)
        return sum(f"circle is {colour}" in answer for colour, answer in zip(HELD_OUT, answers, strict=True))

    before = count_preferred()
    flags = dict(per_device_train_batch_size=1, max_steps=6, learning_rate=3e-4, lr_scheduler_type="constant")
    flags |= dict(data_path=pairs(tmp_path, "train", TRAINED), output_dir=tmp_path / "out", logging_steps=1)
    print(train(lora_enable=True, save_strategy="no", **common, **flags).stderr)
    assert before < count_preferred(adapter=tmp_path / "out") == len(HELD_OUT)
