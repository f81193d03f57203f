"""Data and rewards for --task dpo and grpo."""

import json
from pathlib import Path

from support.data import COLOURS, SIZES, picture, write_records

QUESTION = "What colour is the disc?"
# As a user would write them for TRL. `odd` notes every answer in a file beside this one.
REWARDS = """
import json
from pathlib import Path

def odd(completion_ids, colour, prompts, completions, trainer_state, **kwargs):
    with Path(__file__).with_name("answers.jsonl").open("a") as file:
        print(json.dumps(completion_ids), file=file)
    return [sum(token % 2 for token in ids) / len(ids) + len(c) for ids, c in zip(completion_ids, colour)]

async def short(completions, colour, **kwargs):
    return [None if c == "red" else -len(a[0]["content"]) / 10 for a, c in zip(completions, colour)]

def right_third(completion_ids, colour, **kwargs):
    return [ids[0] % 3 == ["red", "green", "blue"].index(c) for ids, c in zip(completion_ids, colour)]
"""


def say(role, text):
    return {"role": role, "content": text}


def prompts(folder, count, name="train", sizes=SIZES, question=QUESTION):
    """Records of TRL's shape, each with a picture and its disc's colour."""
    records = []
    for number in range(count):
        colour, file = list(COLOURS)[number % 3], f"{name}/{number}.png"
        picture(Path(folder) / file, sizes[number % len(sizes)], colour, seed=1000 * len(name) + number)
        records.append({"prompt": [say("user", question)], "images": [file], "colour": colour})
    return records


def prompt_data(folder, count, name="train", **options):
    return write_records(Path(folder) / f"{name}.jsonl", prompts(folder, count, name, **options))


def pair_data(folder, count, name="train"):
    records = prompts(folder, count, name)
    for number, record in enumerate(records):
        record["chosen"] = [say("assistant", f"It is {record.pop('colour')}." + " Yes." * (number % 3))]
        record["rejected"] = [say("assistant", "A cat" + ", I think" * (number % 2))]
    return write_records(Path(folder) / f"{name}.jsonl", records)


def reward_file(folder):
    path = Path(folder) / "rewards.py"
    path.write_text(REWARDS)
    return path


def noted_answers(rewards):
    """The token ids of each batch that `odd` has seen."""
    return list(map(json.loads, rewards.with_name("answers.jsonl").read_text().splitlines()))
