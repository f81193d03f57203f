"""Draws the example's data: till receipts lying on a table, each with its shop, date and total as JSON."""

import csv
import datetime
import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

SIDE = 512
QUESTION = "Give this receipt's shop, date and total as JSON."
# No held-out receipt comes from a shop that training has seen, so its name has to be read.
PLACES = {
    "train": "Maple Harbor Sunset Corner Willow Summit Golden River Cedar Union Royal Forest Bridge Valley",
    "unseen": "Meadow Silver Castle Garden Orchard Station Island Spring",
}
TRADES = "Market Bakery Cafe Grocery Deli Foods Kitchen Store"
GOODS = "Bread Milk Coffee Apples Cheese Rice Soup Tea Butter Juice Pasta Honey Salad Eggs Olives Cake"

Line = tuple[str, str]


def money(cents: int) -> str:
    return f"{cents // 100}.{cents % 100:02d}"


def invent(draw: random.Random, places: str) -> tuple[dict[str, str], list[Line]]:
    """The fields to be read, and the lines below the heading. Only one of their sums is the total."""
    prices = {name: draw.randint(95, 1995) for name in draw.sample(GOODS.split(), draw.randint(2, 4))}
    tax = sum(prices.values()) * draw.choice([5, 8, 10]) // 100
    total = sum(prices.values()) + tax
    lines = [(name, money(price)) for name, price in prices.items()]
    lines += [("Tax", money(tax)), (draw.choice(["TOTAL", "Total", "Amount due"]), money(total))]
    if draw.random() < 0.5:
        cash = (total // 1000 + 1) * 1000
        lines += [("Cash", money(cash)), ("Change", money(cash - total))]
    fields = {
        "shop": f"{draw.choice(places.split())} {draw.choice(TRADES.split())}",
        "date": str(datetime.date(2019, 1, 1) + datetime.timedelta(draw.randrange(2500))),
        "total": money(total),
    }
    return fields, lines


def photograph(draw: random.Random, fields: dict[str, str], lines: list[Line]) -> Image.Image:
    size, width, margin = draw.randint(28, 32), draw.randint(370, 430), 24
    step, ink = size + 11, (draw.randint(0, 60),) * 3
    font, heading = ImageFont.load_default(size), ImageFont.load_default(size + 10)
    paper = Image.new("RGBA", (width, (len(lines) + 3) * step), (255, 253, draw.randint(235, 255), 255))
    pen = ImageDraw.Draw(paper)
    pen.text((width / 2, 0.8 * step), fields["shop"], ink, heading, "mm")
    pen.text((width / 2, 1.9 * step), fields["date"], ink, font, "mm")
    pen.line((margin, 2.5 * step, width - margin, 2.5 * step), ink, 2)
    for row, (name, amount) in enumerate(lines):
        pen.text((margin, (row + 3.2) * step), name, ink, font, "lm")
        pen.text((width - margin, (row + 3.2) * step), amount, ink, font, "rm")

    paper = paper.rotate(draw.uniform(-2, 2), Image.Resampling.BICUBIC, expand=True)
    table = Image.new("RGB", (SIDE, SIDE), tuple(draw.randint(60, 170) for _ in range(3)))
    table.paste(paper, (draw.randint(0, SIDE - paper.width), draw.randint(0, SIDE - paper.height)), paper)
    return table


def write_set(folder: Path, name: str, count: int) -> None:
    """The pictures, their records, and a plain table from which the tutorial makes records."""
    draw = random.Random(name)
    (folder / name).mkdir(parents=True, exist_ok=True)
    with open(folder / f"{name}.jsonl", "w") as records, open(folder / f"{name}.csv", "w") as table:
        rows = csv.DictWriter(table, ["file", "shop", "date", "total"], lineterminator="\n")
        rows.writeheader()
        for number in range(count):
            fields, lines = invent(draw, PLACES[name])
            image = f"{name}/{number}.jpg"
            photograph(draw, fields, lines).save(folder / image, quality=90)
            rows.writerow({"file": image, **fields})
            messages = [
                {"role": "user", "content": f"<image>{QUESTION}"},
                {"role": "assistant", "content": json.dumps(fields)},
            ]
            print(json.dumps({"id": image, "messages": messages, "images": [image]}), file=records)


if __name__ == "__main__":
    write_set(Path(sys.argv[1]), "train", int(sys.argv[2]))
    write_set(Path(sys.argv[1]), "unseen", int(sys.argv[3]))
