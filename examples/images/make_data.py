"""Draw the pictures of `make demo-images`: a race between two shapes, which the one on the right is winning.

The question does not give that rule, so the model can learn it only from its rewards and the pictures.
"""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "Which colour wins? Answer in one word."
COLOURS = ("red", "green", "blue", "yellow", "purple")
HELD_OUT = 60


def draw_race(rng: random.Random, left: str, right: str) -> Image.Image:
    pen = ImageDraw.Draw(image := Image.new("RGB", (128, 128), "white"))
    for x, colour in ((32, left), (96, right)):
        circle = x + rng.randint(-4, 4), rng.randint(36, 92), rng.randint(16, 27)
        pen.regular_polygon(circle, rng.choice((3, 4, 60)), fill=colour)
    return image


def write_rows(folder: Path, name: str, count: int) -> Path:
    rng, rows = random.Random(name), []
    (folder / name).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        left, right = rng.sample(COLOURS, 2)
        draw_race(rng, left, right).save(folder / (path := f"{name}/{number}.png"))
        rows.append(json.dumps({"question": QUESTION, "image": path, "answer": right}) + "\n")
    (file := folder / f"{name}.jsonl").write_text("".join(rows), encoding="utf-8")
    return file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("outputs/images-data"))
    folder = parser.parse_args().out
    write_rows(folder, "train", 48)
    write_rows(folder, "test", HELD_OUT)


if __name__ == "__main__":
    main()
