"""Draws the pictures of `vision_demo`, and writes its data files into the folder that it is given.

`shuffled.jsonl` is `test.jsonl` with the images in another order, so that looking at them is of no use.
"""

import base64
import io
import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 160, 50),
    "blue": (30, 70, 220),
    "yellow": (240, 220, 20),
    "purple": (130, 40, 170),
    "black": (0, 0, 0),
}
PROMPT = "<image>What color is the shape? Answer with one word in lower case."


def draw_row(colour: str, chance: random.Random) -> dict:
    image, radius = Image.new("RGB", (64, 64), "white"), chance.randint(12, 24)
    circle = chance.randint(radius, 64 - radius), chance.randint(radius, 64 - radius), radius
    ImageDraw.Draw(image).regular_polygon(circle, chance.choice([3, 4, 6, 40]), chance.randrange(90), COLOURS[colour])
    image.quantize(2).save(file := io.BytesIO(), "PNG", optimize=True)
    uri = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"prompt": PROMPT, "images": [uri], "ground_truth": colour}


if __name__ == "__main__":
    chance = random.Random(0)
    train, test = ([draw_row(colour, chance) for colour in list(COLOURS) * each] for each in (8, 6))
    shuffled = [
        row | {"images": other["images"]} for row, other in zip(test, chance.sample(test, len(test)), strict=True)
    ]
    for name, rows in {"train": train, "test": test, "shuffled": shuffled}.items():
        Path(sys.argv[1], f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
