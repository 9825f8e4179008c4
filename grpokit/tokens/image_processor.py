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
    """The text, token count and other inputs that the processor gives to any image of one size."""

    text: str  # the text that replaces its placeholder
    tokens: int  # the number of its own tokens in that text
    layout: dict[str, Tensor]  # its inputs besides the pixels, such as the shape of its grid
    token_types: tuple[str, ...]  # the names of the inputs that mark its tokens


class ImageProcessor:
    """A wrapper around a model's processor, which runs it on an image's pixels only when the model needs them."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor
        self.token_id = processor.image_token_ids[0]
        self.placeholder: str = processor.image_token
        self._image_layout = lru_cache(4096)(self._layout_of_size)

    def process(self, images: list[Image.Image], **options: object) -> dict[str, Any]:
        text = self.placeholder * len(images)
        return dict(self.processor(text=[text], images=[images], add_special_tokens=False, **options))

    def _layout_of_size(self, size: tuple[int, int]) -> ImageLayout:
        found = self.process([Image.new("RGB", size, "gray")], return_text_replacement_offsets=True)
        ids = list(found.pop("input_ids")[0])
        replaced = found.pop("text_replacement_offsets", None)
        types = tuple(name for name in _TOKEN_TYPES if name in found)
        if not replaced or any(list(found[name][0]) != [token == self.token_id for token in ids] for name in types):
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
        layouts = list(map(self.image_layout, references))
        whole = first + "".join(layout.text + after for layout, after in zip(layouts, rest, strict=True))
        hashes = [image_info(reference).mark for reference in references]
        image_tokens = (
            image_token(image_hash, index)
            for image_hash, layout in zip(hashes, layouts, strict=True)
            for index in range(layout.tokens)
        )
        ids = self.processor.tokenizer.encode(whole, add_special_tokens=False)
        return [next(image_tokens) if token == self.token_id else token for token in ids]


class ImageBatch:
    """The images that some sequences hold, by their hashes."""

    def __init__(self, image_processor: ImageProcessor, references: Iterable[str]) -> None:
        self._image_processor = image_processor
        self.token_id = image_processor.token_id
        self._references = {image_info(reference).mark: reference for reference in set(references)}

    def _reference(self, image_hash: int) -> str:
        if image_hash not in self._references:
            raise InputError("An image's file has changed since it was sampled on. Restore it, or pass --overwrite.")
        return self._references[image_hash]

    def images(self, hashes: Sequence[int]) -> list[Image.Image]:
        return [open_image(self._reference(image_hash)) for image_hash in hashes]

    def token_types(self, image_hash: int) -> tuple[str, ...]:
        return self._image_processor.image_layout(self._reference(image_hash)).token_types

    def layout(self, hashes: Sequence[int]) -> dict[str, Tensor]:
        layouts = [self._image_processor.image_layout(self._reference(image_hash)).layout for image_hash in hashes]
        return {name: torch.cat([layout[name] for layout in layouts]) for name in layouts[0]}

    def pixels(self, hashes: Sequence[int]) -> dict[str, Tensor]:
        """Return the processor's inputs for these images, with their layout."""
        found = self._image_processor.process(self.images(hashes), return_tensors="pt")
        return {
            name: value for name, value in found.items() if name not in ("input_ids", "attention_mask", *_TOKEN_TYPES)
        }

    def collapsed(self, token_ids: Sequence[int]) -> list[int]:
        """Return the tokens with one placeholder for each image, for an engine that expands it by itself."""
        ids = list(token_ids)
        image_processor = self._image_processor
        tokenizer = image_processor.processor.tokenizer
        for image_hash in image_hashes_in(token_ids):
            text = image_processor.image_layout(self._reference(image_hash)).text
            expanded = tokenizer.encode(text, add_special_tokens=False)
            first_image_token = next(index for index, token in enumerate(ids) if is_image(token))
            start = first_image_token - expanded.index(self.token_id)
            # The first and last tokens of the expansion may have merged with the text around them.
            span = [self.token_id if is_image(token) else token for token in ids[start:][: len(expanded)]]
            collapsed = tokenizer.decode(span).replace(text, image_processor.placeholder)
            ids[start : start + len(expanded)] = tokenizer.encode(collapsed, add_special_tokens=False)
        return ids
