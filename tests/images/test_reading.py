"""Images as people have them, in the layouts that they come in."""

import base64
import io
import json

import datasets
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from conf_train import load_config
from grpokit import InputError
from grpokit.checks.data_checks import check_splits
from grpokit.data.images import EMBEDDED, ImageError, image_info, open_image
from grpokit.data.splits import hold_out, read_rows, read_source
from tests.images.tiny_vision import picture
from tests.tiny import write_lines

RED, WHITE = (255, 0, 0), (255, 255, 255)


def config_of(**keys):
    return load_config(model_name="-", train_data_path="-", **keys)


def saved(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def url(content):
    return f"{EMBEDDED}image/png;base64,{base64.b64encode(content).decode()}"


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        (saved(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), WHITE),
        (saved(Image.new("LA", (4, 4), (0, 128))), (127, 127, 127)),
        (saved(Image.new("RGB", (4, 4), RED).quantize()), RED),
        (saved(Image.new("RGB", (4, 4), RED).quantize(), transparency=0), WHITE),
        (saved(Image.fromarray(np.full((4, 4), 257 * 100, "uint16"))), (100, 100, 100)),
        (saved(Image.new("F", (4, 4), 0.2), "TIFF"), (51, 51, 51)),
        (saved(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG"), RED),
    ],
    ids=["clear", "half clear", "palette", "clear palette", "16 bits", "float", "CMYK"],
)
def test_each_kind_of_pixel_reads_as_it_looks(content, colour):
    assert open_image(url(content)).getpixel((1, 1)) == colour


def test_a_photo_is_turned_upright():
    (exif := Image.Exif())[0x0112] = 6
    assert open_image(url(saved(picture(0).rotate(90, expand=True), exif=exif))).tobytes() == picture(0).tobytes()


@settings(max_examples=60)
@given(st.sampled_from(["PNG", "JPEG", "GIF", "WEBP"]), st.integers(0, 300), st.binary(max_size=4))
def test_a_damaged_file_is_read_or_refused(kind, place, noise):
    content = saved(picture(0), kind)
    try:
        mode = open_image(url(content[:place] + noise + content[place + 4 :])).mode
    except ImageError:
        return
    assert mode == "RGB"


def test_each_layout_gives_the_same_problem(tmp_path):
    (image := picture(0)).save(tmp_path / "a.png")
    table = datasets.Dataset.from_list([{"question": "What?", "answer": "1", "image": image}])
    table.to_parquet(tmp_path / "rows.parquet")
    (tmp_path / "rows.csv").write_text("Question,Answer,Image\nWhat?,1,a.png\n")

    def asking(part, **columns):
        return [
            {"prompt": [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}], "answer": 1} | columns
        ]

    sources = [
        table,
        str(tmp_path / "rows.parquet"),
        str(tmp_path / "rows.csv"),
        asking({"type": "image"}, images=[image]),
    ]
    sources += [
        asking({"type": "image", "image": image}),
        asking({"type": "image_url", "image_url": {"url": url(saved(image))}}),
    ]
    for source in sources:
        (row,), config = read_source(source, config_of(system_prompt=None))
        assert (row["question"], row["prompt"][0]["content"], config.vision) == ("What?", "<image>What?", True)
        assert image_info(*row["images"]) == image_info(str(tmp_path / "a.png"))
        assert len(json.dumps(row)) < 800  # it does not hold the pixels


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gone.png", "is not a file"),
        ("https://example.org/a.png", "URLs are not fetched"),
        ("cut.png", "cannot be read"),
        ("huge.png", "more than the limit"),
    ],
)
def test_a_bad_image_is_named_with_its_row(tmp_path, name, cause):
    picture(0).save(tmp_path / "good.png")
    (tmp_path / "cut.png").write_bytes(saved(picture(0))[:500])
    Image.new("1", (9500, 9500) if name == "huge.png" else (1, 1)).save(tmp_path / "huge.png")
    file = write_lines(
        tmp_path / "rows.jsonl", [{"question": "What?", "answer": 1, "image": each} for each in ("good.png", name)]
    )
    with pytest.raises(InputError, match=f"line 2: the image .*{name}.*{cause}"):
        read_rows(file, config_of())
    assert len(read_rows(file, config_of(skip_bad_rows=True))) == 1
    assert read_rows(file, config_of(vision=False))[1]["data_image"] == name


def test_a_problem_is_its_question_and_its_picture():
    rows = read_rows(
        [{"question": "What?", "answer": 1, "image": picture(n)} for n in range(20)], config := config_of()
    )
    (copy,) = read_rows([{"question": "what? ", "answer": 1, "image": saved(picture(3), "BMP")}], config)
    assert check_splits(config, rows[:10], [*rows[10:], copy])[0]["overlap"] == 1
    train, held_out, _ = hold_out([*rows, copy], config_of(eval_fraction=0.5))
    assert (3 < len(train) < 18, (copy in train) == (rows[3] in train)) == (True, True)
    assert len(train) + len(held_out) == 21
