"""A model of full size on the CPU. It needs 10 GB of memory and some minutes, so it runs only on request:

    VLTUNE_LARGE_MODEL=FOLDER pytest -s tests/parity/test_large_model.py

The folder holds Qwen2-VL-2B-Instruct, or what `vltune-train init --preset qwen2-vl-2b` writes. The pictures
are photos if VLTUNE_SAMPLE_DATA is set.
"""

import os
from pathlib import Path

import pytest
from PIL import Image
from support import reference
from support.data import chat, picture, write_records
from support.programs import train

MODEL = os.environ.get("VLTUNE_LARGE_MODEL")
SAMPLE_DATA = os.environ.get("VLTUNE_SAMPLE_DATA")
MIN_PIXELS, MAX_PIXELS = 4 * 28 * 28, 36 * 28 * 28
QUESTION = "What is this?"
ANSWERS = {"1.jpg": "A phone charger.", "3.jpg": "A man irons on a taxi.", "49.jpg": "A picture."}

pytestmark = [
    pytest.mark.reference,
    pytest.mark.timeout(3600),
    pytest.mark.skipif(not MODEL, reason="VLTUNE_LARGE_MODEL is not set"),
]


def loss_in_transformers(pictures):
    """From the files onward, with its own processor and positions."""
    import torch
    import transformers

    size = {"shortest_edge": MIN_PIXELS, "longest_edge": MAX_PIXELS}
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    processor.image_processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(MODEL)
    model = reference.load(MODEL)
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
    prompt = processor.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
    total = count = 0
    for name, answer in ANSWERS.items():
        ending = f"{answer}<|im_end|>\n"
        batch = processor(
            text=[prompt + ending], images=[Image.open(pictures / name)], size=size, return_tensors="pt"
        )
        trained = len(processor.tokenizer.encode(ending))
        labels = batch["input_ids"].clone()
        labels[:, :-trained] = -100
        with torch.no_grad():
            total += model(**batch, labels=labels, use_cache=False).loss.item() * trained
        count += trained
    return total / count


def test_the_loss_is_transformers_and_the_merger_alone_lowers_it(tmp_path):
    pictures = Path(SAMPLE_DATA) / "photos" if SAMPLE_DATA else tmp_path
    for seed, name in enumerate([] if SAMPLE_DATA else ANSWERS):
        picture(pictures / name, (400, 200 + 100 * seed), seed=seed)
    records = [chat(f"<image>{QUESTION}", answer, images=[name]) for name, answer in ANSWERS.items()]
    done = train(
        model_name_or_path=MODEL,
        data_path=write_records(tmp_path / "photos.jsonl", records),
        image_folder=pictures,
        output_dir=tmp_path / "out",
        min_pixels=MIN_PIXELS,
        max_pixels=MAX_PIXELS,
        freeze_llm=True,
        freeze_vision_tower=True,
        per_device_train_batch_size=len(records),
        max_steps=4,
        learning_rate=1e-5,
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        save_final_model=False,
    )
    losses = reference.log(tmp_path / "out")
    print(f"\n{done.stderr}losses: {losses}")
    expected = loss_in_transformers(pictures)
    print(f"transformers: {expected}")
    assert losses[0] == pytest.approx(expected, abs=1e-3)
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0] - 1e-2
