"""Let a model see the images among its tokens. Each is encoded once, and put in where the tokens are embedded."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any, Protocol
from unittest import mock

import torch
from torch import Tensor

from grpokit.tokens.token_ids import image_hash, image_hashes_in, is_image, place_of
from grpokit.types import Model
from grpokit.upstream.model_parts import base_of, image_parts

KEPT_BYTES = 256 * 2**20  # of encoded images; past that, the one used longest ago is dropped
_injectable: set[str] = set()  # the types of model that `Sight.learn` has found to need no pixels in their forward pass


class ImageSource(Protocol):
    """`ImageBatch` explains the methods."""

    token_id: int

    def token_types(self, mark: int) -> tuple[str, ...]: ...

    def layout(self, marks: Sequence[int]) -> dict[str, Tensor]: ...

    def pixels(self, marks: Sequence[int]) -> dict[str, Tensor]: ...


def _is_frozen(parts: Sequence[torch.nn.Module]) -> bool:
    """Say whether the parts give the same for good. An adapter would not, as the reference turns it off."""
    return not any(each.requires_grad or "lora_" in name for part in parts for name, each in part.named_parameters())


class VisionFeatures:
    def __init__(self, model: Model, image_batch: ImageSource) -> None:
        self._model, self._image_batch = base_of(getattr(model, "module", model)), image_batch
        self._kept: OrderedDict[object, tuple[object, int]] = vars(self._model).setdefault("_seen", OrderedDict())

    @property
    def is_injectable(self) -> bool:
        return self._model.config.model_type in _injectable

    def _keep(self, key: object, make: Callable[[], Any]) -> Any:
        if key not in self._kept:
            with torch.inference_mode(False), torch.no_grad():
                made = make()
            parts = made.values() if isinstance(made, dict) else [made]
            tensors = (each for part in parts for each in (part if isinstance(part, list | tuple) else [part]))
            self._kept[key] = made, sum(each.nbytes for each in tensors)
        self._kept.move_to_end(key)
        while len(self._kept) > 1 and sum(size for _, size in self._kept.values()) > KEPT_BYTES:
            self._kept.popitem(last=False)
        return self._kept[key][0]

    @contextmanager
    def _tower_run_once(self, mark: int) -> Iterator[None]:
        run = (tower := self._model.get_encoder("image")).forward

        def kept(*args: object, **kwargs: object) -> object:
            return copy(self._keep(("tower", mark), lambda: run(*args, **kwargs)))

        with mock.patch.object(tower, "forward", kept):
            yield

    def _on_device(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: value.to(self._model.device) for name, value in inputs.items()}

    def _encode(self, mark: int) -> Tensor:
        found = self._model.get_image_features(**self._on_device(self._image_batch.pixels([mark])), return_dict=True)
        return torch.cat([part.flatten(0, -2) for part in found.pooler_output])

    def embedded(self, mark: int) -> Tensor:
        """Return an image's embeddings, shaped (tokens, width). Whatever is frozen has run on it only once."""
        if _is_frozen(image_parts(self._model)):
            return self._keep(mark, lambda: self._encode(mark))
        if not _is_frozen([self._model.get_encoder("image")]):
            return self._encode(mark)
        with self._tower_run_once(mark):
            return self._encode(mark)

    @contextmanager
    def with_images(self, input_ids: Tensor) -> Iterator[Tensor]:
        """Provide the ids that the model knows. When it first embeds them, it gets the images' embeddings."""
        places = is_image(input_ids)

        def put_in(layer: object, inputs: object, embeddings: Tensor) -> Tensor:
            handle.remove()
            marks, counts = image_hash(input_ids[places]).unique_consecutive(return_counts=True)
            images = {mark: self.embedded(mark) for mark in dict.fromkeys(marks.tolist())}
            rows = zip(marks.tolist(), place_of(input_ids[places]).split(counts.tolist()), strict=True)
            found = torch.cat([images[mark][own] for mark, own in rows])
            return embeddings.index_put((places,), found.to(embeddings.dtype))

        if not places.any():
            yield input_ids
            return
        with self._model.get_input_embeddings().register_forward_hook(put_in) as handle:
            yield input_ids.masked_fill(places, self._image_batch.token_id)

    def _beside(self, input_ids: Tensor, with_pixels: bool) -> dict[str, Tensor]:
        """Return the inputs from which the model works out its own positions and masks."""
        marks, places = image_hashes_in(input_ids.flatten().tolist()), is_image(input_ids)
        inputs = self._image_batch.pixels(marks) if with_pixels else self._image_batch.layout(marks)
        return self._on_device(inputs | dict.fromkeys(self._image_batch.token_types(marks[0]), places.long()))

    @contextmanager
    def padded(self, input_ids: Tensor, with_pixels: bool = False) -> Iterator[dict[str, Tensor]]:
        """Provide the inputs of the model's own forward pass, or of its `generate`."""
        if not is_image(input_ids).any():
            yield {"input_ids": input_ids}
        elif with_pixels or not self.is_injectable:
            known = input_ids.masked_fill(is_image(input_ids), self._image_batch.token_id)
            yield {"input_ids": known} | self._beside(input_ids, True)
        else:
            with self.with_images(input_ids) as known:
                yield {"input_ids": known} | self._beside(input_ids, False)

    def learn(self, token_ids: list[int]) -> None:
        """Find out, on a sequence with one image, whether embeddings alone give what the pixels give."""
        ids, kind = torch.tensor([token_ids], device=self._model.device), self._model.config.model_type
        with self._tower_run_once(image_hashes_in(token_ids)[0]):
            with self.padded(ids, with_pixels=True) as inputs:
                expected = self._model(**inputs, use_cache=False).logits[0, -1]
            _injectable.add(kind)
            try:
                with self.padded(ids) as inputs:
                    torch.testing.assert_close(self._model(**inputs, use_cache=False).logits[0, -1], expected)
            except Exception:  # an unknown architecture may differ or fail in any way
                _injectable.discard(kind)

    def attends_both_ways(self, token: int) -> bool:
        """Say whether the tokens of this one's image see one another, as Gemma 3's do."""
        return "token_type_ids" in self._image_batch.token_types(image_hash(token))

    @property
    def has_axes(self) -> bool:
        return hasattr(self._model.base_model, "get_rope_index")

    def axes(self, token_ids: Sequence[int]) -> Tensor:
        """Return a sequence's positions in time, height and width, shaped (3, tokens), as Qwen-VL numbers them."""
        ids = torch.tensor([token_ids], device=self._model.device)
        if not is_image(ids).any():
            return torch.arange(len(token_ids), device=ids.device).expand(3, -1)
        return self._model.base_model.get_rope_index(ids, **self._beside(ids, False))[0][:, 0]


def vision_features_of(model: Model, image_batch: ImageSource | None) -> VisionFeatures | None:
    return VisionFeatures(model, image_batch) if image_batch else None


@contextmanager
def padded_inputs(model: Model, image_batch: ImageSource | None, input_ids: Tensor) -> Iterator[dict[str, Tensor]]:
    if image_batch:
        with VisionFeatures(model, image_batch).padded(input_ids) as inputs:
            yield inputs
    else:
        yield {"input_ids": input_ids}
