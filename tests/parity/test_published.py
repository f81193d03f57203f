"""The published SmolVLM-256M against transformers: tokens, labels, tiles, loss, gradients and answers.

A tile costs either side about ten CPU-seconds, so by default the model sees one generated picture, unsplit.
docs/models.md has the variables for the long form. `pytest -s` shows the distances.
"""

import json
import os
import re
from pathlib import Path

import httpx
import huggingface_hub  # before conftest.py hides the user's cache, so that the model is fetched once
import pytest
from PIL import Image, ImageDraw, ImageFont
from support import reference
from support.data import chat, picture, write_records
from support.programs import train
from support.tiled import pillow_processor

pytestmark = pytest.mark.reference

REPOSITORY = os.environ.get("VLTUNE_PUBLISHED", "HuggingFaceTB/SmolVLM-256M-Instruct")
PHOTOS = os.environ.get("VLTUNE_PHOTOS")  # a file of chats
RECORDS = int(os.environ.get("VLTUNE_PHOTO_RECORDS", 1))  # of those, through the model
EDGE = int(os.environ.get("VLTUNE_PHOTO_EDGE", 0))  # their longest edge; 0 leaves them unsplit
NEW_TOKENS = 16


@pytest.fixture(scope="module")
def folder():
    try:
        patterns = ["*.json", "*.txt", "*.jinja", "model.safetensors"]
        return Path(huggingface_hub.snapshot_download(REPOSITORY, allow_patterns=patterns))
    except (huggingface_hub.errors.LocalEntryNotFoundError, httpx.TransportError) as error:
        pytest.skip(f"the hub cannot be reached for {REPOSITORY}: {error}")


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    if PHOTOS:
        found = [json.loads(line) for line in Path(PHOTOS).read_text().splitlines()]
        return [
            r | {"images": [str(Path(PHOTOS).resolve().parent / name) for name in r["images"]]} for r in found
        ]
    folder = tmp_path_factory.mktemp("pictures")
    sign = Image.new("RGB", (640, 410), "white")
    ImageDraw.Draw(sign).text((60, 140), "Platform 12", "navy", ImageFont.load_default(96))
    sign.save(folder / "sign.png")
    tall, wide = picture(folder / "tall.jpg", (333, 901), "green"), picture(folder / "wide.png", (2500, 301))
    pair = chat(
        "Is <image> like <image>?", "No:\n 12 differ.", "Why?", "One is tall.", images=[str(tall), str(wide)]
    )
    pair["messages"].insert(0, {"role": "system", "content": "Be brief."})
    return [chat("<image>What does the sign say?", "Platform 12.", images=[str(folder / "sign.png")]), pair]


def typed(turn):
    parts = filter(None, re.split("(<image>)", turn["content"]))
    content = [{"type": "image"} if part == "<image>" else {"type": "text", "text": part} for part in parts]
    return {"role": turn["role"], "content": content}


def their_sample(processor, record, **settings):
    """The processor's tensors. Labels are what the template writes after the generation prompt."""
    import torch

    turns = [typed(turn) for turn in record["messages"]]
    text = processor.apply_chat_template(turns)
    images = [[Image.open(name) for name in record["images"]]]
    batch = processor(text=[text], images=images, return_tensors="pt", **settings)
    ids = batch["input_ids"][0]
    labels = torch.full_like(ids, -100)

    def place(count, **options):
        """Counted from the end, since all pictures lie before the first answer."""
        start = processor.apply_chat_template(turns[:count], **options)
        assert text.startswith(start) and "<image>" not in text[len(start) :]
        return len(ids) - len(processor.tokenizer.encode(text[len(start) :], add_special_tokens=False))

    for number, turn in enumerate(turns):
        if turn["role"] == "assistant":
            answer = slice(place(number, add_generation_prompt=True), place(number + 1))
            labels[answer] = ids[answer]
    return {"input_ids": ids, "labels": labels, "pixel_values": batch["pixel_values"][0]}


def test_tokens_labels_and_tiles(folder, records, tmp_path):
    tiles = 0
    for number, record in enumerate(records):
        data = write_records(tmp_path / "one.jsonl", [record])
        (ours,) = reference.dump(folder, data, tmp_path / "dump")
        theirs = their_sample(pillow_processor(folder), record)
        assert [name for name, tensor in theirs.items() if not ours[name].equal(tensor)] == [], number
        assert (theirs["labels"] != -100).any()
        tiles += len(theirs["pixel_values"])
    print(f"\n{len(records)} records with {tiles} tiles are equal")


@pytest.fixture(scope="module")
def chosen(folder, records, tmp_path_factory):
    """The data for the model, our flags for it, and transformers' samples."""
    flags = {"longest_edge": EDGE} if EDGE else {"do_image_splitting": False}
    samples = [
        their_sample(pillow_processor(folder), record, **{"size": flags} if EDGE else flags)
        for record in records[:RECORDS]
    ]
    return write_records(tmp_path_factory.mktemp("data") / "chosen.jsonl", records[:RECORDS]), flags, samples


@pytest.fixture(scope="module")
def model(folder):
    return reference.load(folder)


def test_loss_and_every_gradient(folder, model, chosen, tmp_path):
    data, flags, samples = chosen
    loss, gradients = reference.our_step(folder, data, tmp_path / "out", **flags)
    (tmp_path / "out-gradients.safetensors").unlink()
    expected = reference.backward(model, samples)
    errors = reference.errors(gradients, reference.gradients(model))
    model.zero_grad()
    worst = max(errors, key=errors.get)
    tiles = sum(len(sample["pixel_values"]) for sample in samples)
    print(f"\n{tiles} tiles: loss {loss:.6f} for {expected:.6f}")
    print(f"of {len(errors)} gradients the worst is off by {errors[worst]:.1e}: {worst}")
    assert loss == pytest.approx(expected, abs=reference.LOSS_TOLERANCE)
    assert expected < 4  # an untrained model has 10.8
    assert all(error <= reference.GRADIENT_TOLERANCE for error in errors.values())


def test_greedy_answers(folder, model, chosen):
    data, flags, samples = chosen
    done = train("predict", model_name_or_path=folder, data_path=data, max_new_tokens=NEW_TOKENS, **flags)
    for line, sample in zip(done.stdout.splitlines(), samples, strict=True):
        ids = sample["input_ids"][None, : int((sample["labels"] == -100).nonzero()[-1]) + 1]
        pixels = sample["pixel_values"][None]
        answer = model.generate(
            input_ids=ids, pixel_values=pixels, max_new_tokens=NEW_TOKENS, do_sample=False
        )
        expected = pillow_processor(folder).decode(answer[0, ids.shape[1] :], skip_special_tokens=True)
        print(f"\n{expected!r}")
        assert json.loads(line)["prediction"] == expected != ""


def test_the_preset_has_the_published_sizes(folder):
    def size(**model):
        return re.search(r"[\d.]+ million parameters.*", train(dry_run=True, **model).stderr)[0]

    assert size(preset="smolvlm-256m") == size(model_name_or_path=folder)
