"""Small generated data sets: pictures of coloured shapes, short clips, and chats about them."""

import json
import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

COLOURS = {"red": (220, 40, 40), "green": (40, 180, 70), "blue": (50, 80, 220)}
SIZES = [(56, 56), (90, 60), (61, 117), (112, 84)]


def picture(path, size=(56, 56), colour="red", seed=0):
    """Writes a disc on noise, in the format of the path's extension. `size` is width and height."""
    width, height = size
    noise = np.random.default_rng(seed).integers(150, 256, (height, width, 3), dtype=np.uint8)
    image = Image.fromarray(noise)
    ImageDraw.Draw(image).ellipse((width / 5, height / 5, width * 4 / 5, height * 4 / 5), COLOURS[colour])
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return Path(path)


def clip(path, frames=20, rate=10, size=(84, 56)):
    """Writes an H.264 video whose frame k is flat grey of level 10 k, modulo 250."""
    import av

    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=rate, options={"qp": "1"})
        stream.width, stream.height = size
        for k in range(frames):
            pixels = np.full((size[1], size[0], 3), 10 * k % 250, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return Path(path)


def chat(*turns, **fields):
    """A record whose turns are the user's and the assistant's by turns: chat("Hi", "Hello", images=[])."""
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
    return {"messages": messages, **fields}


def write_records(path, records):
    """Writes JSON lines, or an array if the path ends in .json. A record that is a string goes as it is."""
    path = Path(path)
    texts = [r if isinstance(r, str) else json.dumps(r, ensure_ascii=False) for r in records]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        "[\n" + ",\n".join(texts) + "\n]\n" if path.suffix == ".json" else "\n".join(texts) + "\n"
    )
    return path


def _numbered_picture(folder, name, number, rng):
    colour = list(COLOURS)[number % len(COLOURS)]
    file = f"{name}-pictures/{number}.{('jpg', 'png')[number % 2]}"
    picture(Path(folder) / file, rng.choice(SIZES), colour, rng.randrange(1 << 30))
    return file, colour


def chat_data(folder, count=8, seed=0, name="train"):
    """Writes NAME.jsonl and its pictures, and returns its path. Lengths vary; of every six records one has
    only text, one has two pictures and one has two turns."""
    rng = random.Random(f"{name}{seed}")
    records = []
    for number in range(count):
        file, colour = _numbered_picture(folder, name, number, rng)
        answer = f"It is {colour}." + " Yes." * rng.randrange(4)
        if number % 6 == 2:
            records.append(chat(f"What is {number} plus one?", f"It is {number + 1}."))
        elif number % 6 == 3:
            other, _ = _numbered_picture(folder, name, count + number, rng)
            records.append(chat("<image>and<image>What colour is the first?", answer, images=[file, other]))
        elif number % 6 == 4:
            records.append(chat("<image>What shape?", "A disc.", "What colour?", answer, images=[file]))
        else:
            records.append(chat("<image>What colour is the disc?", answer, images=[file]))
    return write_records(Path(folder) / f"{name}.jsonl", records)


def class_data(folder, count=9, seed=0, name="train"):
    """The same for --task classify: the label is the disc's colour."""
    rng = random.Random(f"{name}{seed}")
    pictures = [_numbered_picture(folder, name, number, rng) for number in range(count)]
    records = [{"image": file, "prompt": "What colour?", "label": colour} for file, colour in pictures]
    return write_records(Path(folder) / f"{name}.jsonl", records)
