"""Turn images into tokens and into a model's inputs, with the model's processor."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from grpokit.data.images import ImageError, image_info, open_image
from grpokit.errors import InputError, first_line
from grpokit.tokens.token_ids import image_hashes_in, image_token, is_image

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")  # 1 for the tokens of an image


class ImageLayout(NamedTuple):
    """What the processor makes of any image of one size."""

    text: str  # that replaces its placeholder
    tokens: int  # the number of its own tokens in that text
    layout: dict[str, Tensor]  # its inputs besides the pixels, such as the shape of its grid
    token_types: tuple[str, ...]  # the names of the inputs that mark its tokens


class ImageProcessor:
    """A processor, which is run on the pixels only when a model needs them."""

    def __init__(self, processor: Any) -> None:
        self.processor, self.token_id = processor, processor.image_token_ids[0]
        self.placeholder: str = processor.image_token
        self._image_layout = lru_cache(4096)(self._known_layouts)

    def process(self, images: list[Image.Image], **options: object) -> dict[str, Any]:
        text = self.placeholder * len(images)
        return dict(self.processor(text=[text], images=[images], add_special_tokens=False, **options))

    def _known_layouts(self, size: tuple[int, int]) -> ImageLayout:
        found = self.process([Image.new("RGB", size, "gray")], return_text_replacement_offsets=True)
        ids, replaced = list(found.pop("input_ids")[0]), found.pop("text_replacement_offsets", None)
        types = tuple(name for name in _TOKEN_TYPES if name in found)
        if not replaced or any(list(found[name][0]) != [each == self.token_id for each in ids] for name in types):
            raise InputError(
                f"vision: {type(self.processor).__name__} does not put an image into the text as a run of tokens. "
                "Name a model that does, such as one of Qwen-VL, Gemma 3, SmolVLM or LLaVA."
            )
        names = [name for name in found if not name.startswith(("pixel_", "attention_mask", *_TOKEN_TYPES))]
        layout = {name: torch.as_tensor(found[name]) for name in names}
        return ImageLayout(replaced[0][0]["replacement"], ids.count(self.token_id), layout, types)

    def image_layout(self, reference: str) -> ImageLayout:
        try:
            return self._image_layout(image_info(reference).size)
        except InputError:
            raise
        except ValueError as error:
            cause = str(error) if isinstance(error, ImageError) else f"{first_line(error)}. Replace it"
            raise InputError(f"The model cannot take the image {reference[:80]}: {cause}.") from None

    def escape_special_tokens(self, text: str) -> str:
        """Break up a placeholder that is only text, so that no image is looked for there."""
        for token in {self.placeholder, self.processor.tokenizer.convert_ids_to_tokens(self.token_id)}:
            text = text.replace(token, f"{token[0]} {token[1:]}")
        return text

    def encode(self, text: str, references: Sequence[str]) -> list[int]:
        """Return the tokens of a text with a placeholder for each image. An image's tokens say which it is."""
        first, *rest = text.split(self.placeholder)
        if len(rest) != len(references):
            raise InputError("The model's chat template leaves out an image of a message. Put it in a user's turn.")
        image_layouts = list(map(self.image_layout, references))
        whole = first + "".join(
            image_layout.text + after for image_layout, after in zip(image_layouts, rest, strict=True)
        )
        marks = [image_info(reference).mark for reference in references]
        own = (
            image_token(mark, n)
            for mark, image_layout in zip(marks, image_layouts, strict=True)
            for n in range(image_layout.tokens)
        )
        ids = self.processor.tokenizer.encode(whole, add_special_tokens=False)
        return [next(own) if token == self.token_id else token for token in ids]


class ImageBatch:
    """The images that some sequences hold, by their marks."""

    def __init__(self, image_processor: ImageProcessor, references: Iterable[str]) -> None:
        self._image_processor, self.token_id = image_processor, image_processor.token_id
        self._references = {image_info(reference).mark: reference for reference in set(references)}

    def _reference(self, mark: int) -> str:
        if mark not in self._references:
            raise InputError("An image's file has changed since it was sampled on. Restore it, or pass --overwrite.")
        return self._references[mark]

    def images(self, marks: Sequence[int]) -> list[Image.Image]:
        return [open_image(self._reference(mark)) for mark in marks]

    def token_types(self, mark: int) -> tuple[str, ...]:
        return self._image_processor.image_layout(self._reference(mark)).token_types

    def layout(self, marks: Sequence[int]) -> dict[str, Tensor]:
        layouts = [self._image_processor.image_layout(self._reference(mark)).layout for mark in marks]
        return {name: torch.cat([layout[name] for layout in layouts]) for name in layouts[0]}

    def pixels(self, marks: Sequence[int]) -> dict[str, Tensor]:
        """Return the processor's inputs for these images, with their layout."""
        found = self._image_processor.process(self.images(marks), return_tensors="pt")
        return {
            name: value for name, value in found.items() if name not in ("input_ids", "attention_mask", *_TOKEN_TYPES)
        }

    def collapsed(self, token_ids: Sequence[int]) -> list[int]:
        """Return the tokens with one placeholder for each image, for an engine that expands it by itself."""
        ids, image_processor, tokenizer = (
            list(token_ids),
            self._image_processor,
            self._image_processor.processor.tokenizer,
        )
        for mark in image_hashes_in(token_ids):
            text = image_processor.image_layout(self._reference(mark)).text
            own = tokenizer.encode(text, add_special_tokens=False)
            start = next(place for place, token in enumerate(ids) if is_image(token)) - own.index(self.token_id)
            # Its first and last tokens may have merged with the text around them.
            around = tokenizer.decode([self.token_id if is_image(each) else each for each in ids[start:][: len(own)]])
            ids[start : start + len(own)] = tokenizer.encode(
                around.replace(text, image_processor.placeholder), add_special_tokens=False
            )
        return ids
