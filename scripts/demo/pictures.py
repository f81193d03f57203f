"""Draws the demo's data: a coloured disc on a grainy ground, and a question about it. Needs no package."""

import json
import random
import struct
import sys
import zlib
from pathlib import Path

SIDE = 56
COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 190, 60),
    "blue": (50, 80, 230),
    "yellow": (235, 220, 50),
    "purple": (170, 50, 200),
}
GROUNDS = {"dark": 35, "light": 215}


def png(rows: list[bytes]) -> bytes:
    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", SIDE, SIDE, 8, 2, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows), 1)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(pixels) + chunk(b"IEND")


def draw_disc(draw: random.Random, colour: str, ground: str) -> bytes:
    radius = draw.randint(12, 20)
    centre_x, centre_y = (draw.randint(radius, SIDE - radius) for _ in range(2))
    ink = bytes(level + draw.randint(-20, 20) for level in COLOURS[colour])
    level = GROUNDS[ground] + draw.randint(-15, 15)
    grain = bytes(level - 16 + value % 32 for value in range(256))
    rows = []
    for y in range(SIDE):
        row = bytearray(draw.randbytes(3 * SIDE).translate(grain))
        half = int(max(radius**2 - (y - centre_y) ** 2, 0) ** 0.5)
        row[3 * (centre_x - half) : 3 * (centre_x + half)] = ink * (2 * half)
        rows.append(bytes(row))
    return png(rows)


def write_set(folder: Path, name: str, count: int) -> None:
    draw = random.Random(name)
    (folder / name).mkdir(parents=True, exist_ok=True)
    with open(folder / f"{name}.jsonl", "w") as records:
        for number in range(count):
            colour, ground = draw.choice(list(COLOURS)), draw.choice(list(GROUNDS))
            image = f"{name}/{number}.png"
            (folder / image).write_bytes(draw_disc(draw, colour, ground))
            messages = [
                {"role": "user", "content": "<image>What is this?"},
                {"role": "assistant", "content": f"{colour} on {ground}"},
            ]
            print(json.dumps({"messages": messages, "images": [image]}), file=records)


if __name__ == "__main__":
    write_set(Path(sys.argv[1]), "train", 1600)
    write_set(Path(sys.argv[1]), "unseen", 100)
