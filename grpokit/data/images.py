"""The images that a row names, or that a tool brings. Each is held as a reference: a path, or a data URL."""

import base64
import hashlib
import io
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlparse
from urllib.request import url2pathname

from PIL import Image, ImageOps

from grpokit.config.shared_config import SharedConfig
from grpokit.data.columns import Columns, plain_name
from grpokit.data.prompts import Message, Messages
from grpokit.data.records import Fields
from grpokit.data.turns import IMAGE, images_of, in_parts
from grpokit.errors import InputError, first_line
from grpokit.files import cache_folder, explained_writing

EMBEDDED = "data:"
MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")  # not EPS, which is a program
_PICTURE_NAME = re.compile(r"(?i)[^\n]{1,1000}\.(?:png|jpe?g|webp|gif|bmp|tiff?|avif|ppm)")
_BASE64 = re.compile(r"(?:iVBORw0KGgo|/9j/|R0lGOD|UklGR)[A-Za-z\d+/=\s]{40,}")  # PNG, JPEG, GIF and WebP
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"BM", b"II*\0", b"MM\0*")
_NUMBERED_PLACEHOLDER = re.compile(r"<image[ _]?(\d+)>")
SMALL = 24  # pixels on each side of the copies by which pictures are compared
SMALL_TOLERANCE = 12  # two pictures are the same if no value of those copies differs by more
THUMBNAIL = 160  # pixels on the longer side


class ImageError(ValueError):
    """An error for an image that cannot be used. A caller that knows the image's row adds it to the message."""


def _as_rgb(image: Image.Image) -> Image.Image:
    """Return an image as a person sees it: upright, in 8 bits, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # a plain conversion would clip, and leave a 16-bit image white
        image = image.convert("F")
        brightest: Any = image.getextrema()[1]
        if brightest <= 1:
            white = 1
        elif brightest <= 255:
            white = 255
        else:
            white = max(65535, brightest)
        scale = 255 / white
        image = image.point(lambda value: value * scale + 0.5).convert("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _is_cached(reference: str) -> bool:
    return reference.startswith(str(cache_folder() / "images"))


def open_image(reference: str) -> Image.Image:
    is_url = reference.startswith(EMBEDDED)
    name = "an embedded image" if is_url or _is_cached(reference) else f"the image {reference[:200]}"
    try:
        source = io.BytesIO(base64.b64decode(reference.partition(",")[2])) if is_url else reference
        with warnings.catch_warnings(action="ignore"), Image.open(source, formats=FORMATS) as file:
            if file.width * file.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return _as_rgb(file)
    except Image.DecompressionBombError:
        raise ImageError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels. Shrink it") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise ImageError(f"{name} cannot be read ({first_line(error)}). Replace it with a whole PNG or JPEG") from None


class ImageInfo(NamedTuple):
    """The facts that identify an image: its hash, its size and a small copy."""

    mark: int  # 40 bits of a hash of its pixels, so copies have the same under any name
    size: tuple[int, int]
    small: bytes  # its pixels at a small fixed size, which saving it again hardly changes


def _measure(reference: str, *version: int) -> ImageInfo:
    """Read an image's facts. `version` is only a part of the cache key, so that a changed file is read again."""
    image = open_image(reference)
    image_hash = int(hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:10], 16)
    small = image.resize((SMALL, SMALL), Image.Resampling.BILINEAR)
    return ImageInfo(image_hash, image.size, small.tobytes())


_facts_of_file = cache(_measure)
_facts_of_embedded = lru_cache(256)(_measure)


def image_info(reference: str) -> ImageInfo:
    if reference.startswith(EMBEDDED) or not os.path.isfile(reference):
        return _facts_of_embedded(reference)
    status = os.stat(reference)
    return _facts_of_file(reference, status.st_mtime_ns, status.st_size)


def image_hashes(turns: str | Messages) -> list[str]:
    return [str(image_info(image).mark) for image in images_of(turns)]


def require_images(prompts: Iterable[str | Messages]) -> None:
    """Raise if an image of these prompts can no longer be read. Every rank calls this, so that all stop and save."""
    try:
        for prompt in prompts:
            image_hashes(prompt)
    except ImageError as error:
        raise InputError(f"A row's image has changed since the run began: {error}.") from None


def same_pictures(references: Sequence[str]) -> dict[str, str]:
    """Map each image's hash to that of the first image with the same picture, such as a resaved or resized copy."""
    if not references:
        return {}
    import numpy as np
    from scipy.spatial import KDTree

    smalls = dict(sorted({str(facts.mark): facts.small for facts in map(image_info, references)}.items()))
    hashes = list(smalls)
    pixels = np.frombuffer(b"".join(smalls.values()), np.uint8).reshape(len(hashes), -1).astype(np.int16)
    # The tree finds candidates by the mean colours of a 3 × 3 grid, and their pixels are then compared.
    grid = pixels.reshape(len(hashes), 3, SMALL // 3, 3, SMALL // 3, 3).mean((2, 4))
    tree = KDTree(grid.reshape(len(hashes), -1))
    first: dict[str, str] = {}
    for index, image_hash in enumerate(hashes):
        if image_hash not in first:
            near = np.array(tree.query_ball_point(tree.data[index], SMALL_TOLERANCE / 3, p=np.inf))
            for other in near[np.abs(pixels[near] - pixels[index]).max(1) <= SMALL_TOLERANCE]:
                first.setdefault(hashes[other], image_hash)
    return first


def _data_url(content: bytes, kind: str = "") -> str:
    return f"{EMBEDDED}{kind};base64,{base64.b64encode(content).decode()}"


def _saved(image: Image.Image, kind: str) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind)
    return buffer.getvalue()


def embedded(image: Image.Image) -> str:
    return _data_url(_saved(_as_rgb(image), "PNG"), "image/png")


def thumbnail(reference: str) -> str:
    """Return a small copy as a data URL, for a run's folder to hold."""
    image = open_image(reference)
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    return _data_url(_saved(image, "JPEG"), "image/jpeg")


def with_thumbnails(turns: Any, small: Callable[[str], str] = thumbnail) -> Any:
    """Return a prompt or a transcript with a thumbnail for each image, as a run's folder stores it."""
    if not images_of(turns):
        return turns
    return [turn | {"images": list(map(small, turn["images"]))} if turn.get("images") else turn for turn in turns]


def _kept_on_disk(content: bytes) -> str:
    """Write an image that a row holds to the cache, so that the rows in memory stay small."""
    path = cache_folder() / "images" / hashlib.sha256(content).hexdigest()[:32]
    if not path.is_file():
        with explained_writing(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(f".{os.getpid()}")
            partial.write_bytes(content)
            partial.replace(path)
    return str(path)


def as_in_its_row(reference: str) -> str:
    """Return a reference that does not depend on where the cache lies."""
    return _data_url(Path(reference).read_bytes()) if _is_cached(reference) else reference


def _unwrapped(image: Any) -> Any:
    """Return the image inside an object such as Parquet and verl write. For a list, return its first image."""
    if isinstance(image, list) and image:
        return _unwrapped(image[0])
    if not isinstance(image, dict):
        return image
    values = map(image.get, ("bytes", "path", "image", "image_url", "url"))
    return _unwrapped(next(filter(None, values), ""))


def is_picture(value: object) -> bool:
    """Say whether a field holds an image or the name of one, or a list of such."""
    image = _unwrapped(value)
    if isinstance(image, bytes):
        return image.startswith(_SIGNATURES) or image[8:12] in (b"WEBP", b"avif")
    if isinstance(image, str):
        return image.startswith(f"{EMBEDDED}image") or bool(_PICTURE_NAME.fullmatch(image) or _BASE64.match(image))
    return isinstance(image, Image.Image)


def is_embedded(value: object) -> bool:
    """Say whether a field holds an image itself, which is too large to keep with its row."""
    image = _unwrapped(value)
    return is_picture(image) and not (isinstance(image, str) and _PICTURE_NAME.fullmatch(image))


def _file_of(name: str, folder: Path) -> Path | None:
    name = url2pathname(urlparse(name).path) if name.startswith("file://") else name
    paths = (folder / name, folder / name.replace("\\", "/"), Path(os.path.expanduser(name)))
    return next(filter(os.path.isfile, paths), None)


def _is_missing(value: object, folder: Path) -> bool:
    """Say whether a field names a file that is not there."""
    image = _unwrapped(value)
    return isinstance(image, str) and bool(_PICTURE_NAME.fullmatch(image)) and not _file_of(image, folder)


def _reference(image: Any, folder: Path) -> str:
    image = _unwrapped(image)
    if isinstance(image, Image.Image):
        return _kept_on_disk(_saved(_as_rgb(image), "PNG"))
    if isinstance(image, bytes):
        return _kept_on_disk(image)
    name = str(image)
    if name.startswith(EMBEDDED) or _BASE64.fullmatch(name):
        return _kept_on_disk(base64.b64decode(name.rpartition(",")[2]))
    if path := _file_of(name, folder):
        return str(path)
    raise ImageError(
        f"the image {name[:200]} is not a file. Give a path from the data's folder; URLs are not fetched. "
        "To train on the text alone, set vision: false"
    )


def _image_parts(turn: object) -> list[dict[str, Any]]:
    content = turn.get("content") if isinstance(turn, dict) else None
    parts = content if isinstance(content, list) else []
    return [part for part in parts if isinstance(part, dict) and "image" in str(part.get("type"))]


def has_image_part(turn: object) -> bool:
    return bool(_image_parts(turn))


def inline_images(messages: object) -> list[Any]:
    """Return the images that the parts of OpenAI's messages name."""
    parts = [part for turn in (messages if isinstance(messages, list) else []) for part in _image_parts(turn)]
    found = [part[key] for part in parts for key in ("image_url", "image", "url", "path", "value") if part.get(key)]
    return [image.get("url", image) if isinstance(image, dict) else image for image in found]


def attach_images(turns: Messages, images: Any, folder: Path) -> list[str]:
    """Give each <image> placeholder in the turns its image, and return the images' references.

    If there is no placeholder, the images go before the first question.
    """
    found = [_reference(image, folder) for image in (images if isinstance(images, list) else [images])]
    for reference in found:
        image_info(reference)  # so that a bad one is named with its row
    asked = [turn for turn in turns if turn["role"] in ("user", "tool")]
    placeholders = sum(turn["content"].count(IMAGE) for turn in asked)
    if not placeholders:
        asked[0]["content"] = IMAGE * len(found) + asked[0]["content"]
    elif placeholders != len(found):
        raise ImageError(f"the questions have {placeholders} {IMAGE} marks for {len(found)} images. Give one for each")
    waiting = iter(found)
    for turn in asked:
        if turn["role"] == "user" or IMAGE in turn["content"]:
            turn["images"] = [next(waiting) for _ in range(turn["content"].count(IMAGE))]
    return found


def image_columns(fields: Fields, config: SharedConfig) -> list[str]:
    """Return the columns whose name says that they hold the row's images."""
    if config.vision is False:
        return []
    return [name for name in fields if plain_name(name) in ("images", "image")]


def _pictures(fields: Fields, config: SharedConfig, folder: Path, read: Collection[str | None]) -> Any:
    """Return the images in the column that is named for them, or else those in any column that is not `read`."""
    named = next(filter(None, map(fields.get, image_columns(fields, config))), None)
    if config.vision is False or (named and not _is_missing(named, folder)):
        return named
    others = [
        fields[name] for name in fields if name not in (*read, *config.ignore_fields) and is_picture(fields[name])
    ]
    present = [value for value in others if not _is_missing(value, folder)]
    return [image for value in present for image in (value if isinstance(value, list) else [value])] or named


def _at_numbered_placeholders(turns: Messages, images: list[Any]) -> list[Any]:
    """Rewrite placeholders such as <image 1> as plain ones, and return the images in the placeholders' order.

    Images that no placeholder names come first.
    """
    asked = [turn for turn in turns if turn["role"] == "user"]
    numbers = [int(number) for turn in asked for number in _NUMBERED_PLACEHOLDER.findall(turn["content"])]
    if not numbers:
        return images
    if unknown := [number for number in numbers if not 1 <= number <= len(images)]:
        raise ImageError(f"the question has a mark for image {unknown[0]}, and the row has {len(images)}. Mend it")
    unnamed = [image for number, image in enumerate(images, 1) if number not in numbers]
    for turn in asked:
        turn["content"] = _NUMBERED_PLACEHOLDER.sub(IMAGE, turn["content"])
    asked[0]["content"] = IMAGE * len(unnamed) + asked[0]["content"]
    return unnamed + [images[number - 1] for number in numbers]


def take_images(turns: Messages, fields: Fields, columns: Columns, config: SharedConfig, folder: Path) -> list[str]:
    """Attach a row's images to its turns, and return them. `columns` says where the turns came from."""
    given = fields.get(columns.messages or "")
    read = (*columns.question, columns.messages, columns.answer)
    images = inline_images(given) if not any(map(fields.get, image_columns(fields, config))) else None
    images = images or _pictures(fields, config, folder, read)
    if images and config.vision is False:
        raise ImageError("a message has an image, and vision is off. Set vision: true")
    if not images and isinstance(given, list) and any(map(has_image_part, given)):
        raise ImageError("a message has a part for an image, and the row has no image. Give it one")
    if not images and config.freeze_language:
        raise ImageError("the row has no image, so with freeze_language it would teach nothing. Remove it")
    if not images:
        return []
    images = _at_numbered_placeholders(turns, images if isinstance(images, list) else [images])
    return attach_images(turns, images, folder)


def as_openai_parts(turn: Message) -> Message:
    """Return a turn with its images inside it, as a client of OpenAI's sends them."""
    images = turn.get("images")
    if not images:
        return turn
    turn = in_parts(turn)
    urls = ({"type": "image_url", "image_url": {"url": embedded(open_image(image))}} for image in images)
    return turn | {"content": [next(urls) if part["type"] == "image" else part for part in turn["content"]]}


def shown_parts(value: object) -> tuple[str, list[str]] | None:
    """Return the text and the images of what a tool or an environment returned, if it holds an image."""
    items: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    items = [item.get("image", item.get("text", item)) if isinstance(item, dict) else item for item in items]
    images = [embedded(item) for item in items if isinstance(item, Image.Image)]
    if not images:
        return None
    text = "".join(IMAGE if isinstance(item, Image.Image) else str(item).replace(IMAGE, "") for item in items)
    return text, images


@dataclass
class OpenedLater(Sequence[Any]):
    """A lazy list of each completion's images, or of its first image. They are read only if a reward looks at them."""

    references: list[list[str]]
    only_first: bool

    def __len__(self) -> int:
        return len(self.references)

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return OpenedLater(self.references[row], self.only_first)
        images: Iterator[Image.Image] = map(open_image, self.references[row])
        return next(images, None) if self.only_first else list(images)
