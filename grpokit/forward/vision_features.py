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
# These are the model types that `VisionFeatures.learn` has found to need no pixels in their forward pass.
_injectable: set[str] = set()


class ImageSource(Protocol):
    """The images of a batch, which are looked up by their hashes. `ImageBatch` implements this."""

    token_id: int

    def token_types(self, image_hash: int) -> tuple[str, ...]: ...

    def layout(self, hashes: Sequence[int]) -> dict[str, Tensor]: ...

    def pixels(self, hashes: Sequence[int]) -> dict[str, Tensor]: ...


def _is_frozen(parts: Sequence[torch.nn.Module]) -> bool:
    """Say whether the modules' outputs never change. With an adapter they do, as the KL reference turns it off."""
    return not any(
        parameter.requires_grad or "lora_" in name for part in parts for name, parameter in part.named_parameters()
    )


class VisionFeatures:
    """The embeddings of a batch's images, and the other inputs that a model needs for them."""

    def __init__(self, model: Model, image_batch: ImageSource) -> None:
        self._model = base_of(getattr(model, "module", model))
        self._image_batch = image_batch
        # The cache is kept on the model, so that it outlives this batch. It holds each value with its size in bytes.
        self._kept: OrderedDict[object, tuple[object, int]] = vars(self._model).setdefault("_seen", OrderedDict())

    @property
    def is_injectable(self) -> bool:
        """Whether the model can take an image as embeddings alone, with no pixels."""
        return self._model.config.model_type in _injectable

    def _keep(self, key: object, make: Callable[[], Any]) -> Any:
        """Return the cached value of `key`, and call `make` for it if there is none."""
        if key not in self._kept:
            with torch.inference_mode(False), torch.no_grad():
                made = make()
            parts = made.values() if isinstance(made, dict) else [made]
            tensors = (tensor for part in parts for tensor in (part if isinstance(part, list | tuple) else [part]))
            self._kept[key] = made, sum(tensor.nbytes for tensor in tensors)
        self._kept.move_to_end(key)
        while len(self._kept) > 1 and sum(size for _, size in self._kept.values()) > KEPT_BYTES:
            self._kept.popitem(last=False)
        return self._kept[key][0]

    @contextmanager
    def _tower_run_once(self, pixel_hash: int) -> Iterator[None]:
        """Cache the vision tower's output for this image inside the block."""
        tower = self._model.get_encoder("image")
        run = tower.forward

        def kept(*args: object, **kwargs: object) -> object:
            return copy(self._keep(("tower", pixel_hash), lambda: run(*args, **kwargs)))

        with mock.patch.object(tower, "forward", kept):
            yield

    def _on_device(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: value.to(self._model.device) for name, value in inputs.items()}

    def _encode(self, pixel_hash: int) -> Tensor:
        features = self._model.get_image_features(
            **self._on_device(self._image_batch.pixels([pixel_hash])), return_dict=True
        )
        return torch.cat([part.flatten(0, -2) for part in features.pooler_output])

    def embedded(self, pixel_hash: int) -> Tensor:
        """Return an image's embeddings, shaped (tokens, width). The frozen modules run only once for an image."""
        if _is_frozen(image_parts(self._model)):
            return self._keep(pixel_hash, lambda: self._encode(pixel_hash))
        if not _is_frozen([self._model.get_encoder("image")]):
            return self._encode(pixel_hash)
        with self._tower_run_once(pixel_hash):
            return self._encode(pixel_hash)

    @contextmanager
    def with_images(self, input_ids: Tensor) -> Iterator[Tensor]:
        """Provide the ids with the model's own image token in place of ours.

        The first time that the model embeds them, a hook puts the images' embeddings in.
        """
        image_mask = is_image(input_ids)

        def put_in(layer: object, inputs: object, embeddings: Tensor) -> Tensor:
            handle.remove()
            hashes, counts = image_hash(input_ids[image_mask]).unique_consecutive(return_counts=True)
            images = {pixel_hash: self.embedded(pixel_hash) for pixel_hash in dict.fromkeys(hashes.tolist())}
            runs = zip(hashes.tolist(), place_of(input_ids[image_mask]).split(counts.tolist()), strict=True)
            features = torch.cat([images[pixel_hash][indices] for pixel_hash, indices in runs])
            return embeddings.index_put((image_mask,), features.to(embeddings.dtype))

        if not image_mask.any():
            yield input_ids
            return
        with self._model.get_input_embeddings().register_forward_hook(put_in) as handle:
            yield input_ids.masked_fill(image_mask, self._image_batch.token_id)

    def _image_inputs(self, input_ids: Tensor, with_pixels: bool) -> dict[str, Tensor]:
        """Return the inputs from which the model works out its own positions and masks."""
        hashes = image_hashes_in(input_ids.flatten().tolist())
        image_mask = is_image(input_ids)
        inputs = self._image_batch.pixels(hashes) if with_pixels else self._image_batch.layout(hashes)
        type_names = self._image_batch.token_types(hashes[0])
        return self._on_device(inputs | dict.fromkeys(type_names, image_mask.long()))

    @contextmanager
    def padded(self, input_ids: Tensor, with_pixels: bool = False) -> Iterator[dict[str, Tensor]]:
        """Provide the inputs of the model's own forward pass, or of its `generate`."""
        if not is_image(input_ids).any():
            yield {"input_ids": input_ids}
        elif with_pixels or not self.is_injectable:
            model_ids = input_ids.masked_fill(is_image(input_ids), self._image_batch.token_id)
            yield {"input_ids": model_ids} | self._image_inputs(input_ids, with_pixels=True)
        else:
            with self.with_images(input_ids) as model_ids:
                yield {"input_ids": model_ids} | self._image_inputs(input_ids, with_pixels=False)

    def learn(self, token_ids: list[int]) -> None:
        """Find out, on a sequence with one image, whether embeddings alone give what the pixels give."""
        ids = torch.tensor([token_ids], device=self._model.device)
        model_type = self._model.config.model_type
        with self._tower_run_once(image_hashes_in(token_ids)[0]):
            with self.padded(ids, with_pixels=True) as inputs:
                expected = self._model(**inputs, use_cache=False).logits[0, -1]
            _injectable.add(model_type)
            try:
                with self.padded(ids) as inputs:
                    torch.testing.assert_close(self._model(**inputs, use_cache=False).logits[0, -1], expected)
            except Exception:  # an unknown architecture may differ or fail in any way
                _injectable.discard(model_type)

    def attends_both_ways(self, token: int) -> bool:
        """Say whether the tokens of this token's image all attend to one another, as Gemma 3's do."""
        return "token_type_ids" in self._image_batch.token_types(image_hash(token))

    @property
    def has_axes(self) -> bool:
        """Whether the model's rotary positions have several axes, as Qwen-VL's do."""
        return hasattr(self._model.base_model, "get_rope_index")

    def axes(self, token_ids: Sequence[int]) -> Tensor:
        """Return a sequence's positions in time, height and width, shaped (3, tokens), as Qwen-VL numbers them."""
        ids = torch.tensor([token_ids], device=self._model.device)
        if not is_image(ids).any():
            return torch.arange(len(token_ids), device=ids.device).expand(3, -1)
        return self._model.base_model.get_rope_index(ids, **self._image_inputs(ids, with_pixels=False))[0][:, 0]


def vision_features_of(model: Model, image_batch: ImageSource | None) -> VisionFeatures | None:
    return VisionFeatures(model, image_batch) if image_batch else None


@contextmanager
def padded_inputs(model: Model, image_batch: ImageSource | None, input_ids: Tensor) -> Iterator[dict[str, Tensor]]:
    if image_batch:
        with VisionFeatures(model, image_batch).padded(input_ids) as inputs:
            yield inputs
    else:
        yield {"input_ids": input_ids}
