"""Asks transformers with peft the example's held-out questions, from nothing but the run's output folder, and
fails unless every answer is the one that vltune gave."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, Idefics3ImageProcessorPil

MAX_NEW_TOKENS = 64


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def ask(model: Any, processor: Any, records: list[dict[str, Any]], folder: Path) -> list[str]:
    questions = [record["messages"][0]["content"].removeprefix("<image>") for record in records]
    chats = [
        [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": q}]}] for q in questions
    ]
    prompts = processor.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    images = [[Image.open(folder / record["images"][0])] for record in records]
    batch = processor(text=prompts, images=images, return_tensors="pt")
    ids = model.generate(**batch, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
    return list(processor.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True))


def main(example: Path) -> None:
    output = example / "output"
    base = PeftConfig.from_pretrained(output).base_model_name_or_path
    model = PeftModel.from_pretrained(
        AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32), output
    )
    processor = AutoProcessor.from_pretrained(output)
    processor.image_processor = Idefics3ImageProcessorPil.from_pretrained(output)

    theirs = ask(model, processor, read_lines(example / "data/unseen.jsonl"), example / "data")
    same = 0
    for answer, other in zip(read_lines(example / "after.jsonl"), theirs, strict=True):
        if answer["prediction"].strip() == other.strip():
            same += 1
        else:
            print(f"{answer['id']}: vltune says {answer['prediction']!r}, and transformers {other!r}")
    print(f"{same} of {len(theirs)} answers are the same in transformers with peft")
    sys.exit(same < len(theirs))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
