"""Draw the pictures of `make demo-images`: trays of parts, which fail if one part is a triangle.

The question does not give that rule, so the model can learn it only from its rewards and the pictures.
"""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "Does this tray of parts pass the inspection? Answer yes or no."
COLOURS = ("red", "green", "blue", "orange", "purple")
CORNERS = ((32, 32), (96, 32), (32, 96), (96, 96))


def draw_tray(rng: random.Random, passes: bool) -> Image.Image:
    pen = ImageDraw.Draw(image := Image.new("RGB", (128, 128), "white"))
    for place, (x, y) in enumerate(rng.sample(CORNERS, rng.randint(1, 3))):
        circle, colour = (x + rng.randint(-5, 5), y + rng.randint(-5, 5), rng.randint(18, 26)), rng.choice(COLOURS)
        pen.regular_polygon(circle, 3 if place == 0 and not passes else rng.choice((4, 60)), fill=colour)
    return image


def write_rows(folder: Path, name: str, count: int) -> Path:
    rng, rows = random.Random(name), []
    (folder / name).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        draw_tray(rng, passes := number % 2 == 0).save(folder / (path := f"{name}/{number}.png"))
        rows.append(json.dumps({"question": QUESTION, "image": path, "answer": "yes" if passes else "no"}) + "\n")
    (file := folder / f"{name}.jsonl").write_text("".join(rows), encoding="utf-8")
    return file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("outputs/images-data"))
    folder = parser.parse_args().out
    write_rows(folder, "train", 200)
    write_rows(folder, "test", 100)


if __name__ == "__main__":
    main()
