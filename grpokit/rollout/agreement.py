"""The check at start-up that our attention reproduces the model as it is loaded."""

from typing import Literal

import torch
from PIL import Image
from torch import Tensor

from grpokit.data.album import Album
from grpokit.data.images import embedded
from grpokit.data.tokens import PromptCodec
from grpokit.errors import first_line
from grpokit.models.packing import PackedRow, UnsupportedModelError
from grpokit.models.shards import base_of, sharded_inference
from grpokit.models.sight import Sight, padded_inputs, sight_of
from grpokit.rollout.engine import Sampling, inference
from grpokit.rollout.native import NativeEngine
from grpokit.types import Model, Tokenizer

Paths = Literal["engine", "packed", "both"]
TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.1, torch.bfloat16: 0.25}  # mean gap in log-probability


class _WindowProbe(PackedRow):
    windows: set[int | None]

    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        self.windows.add(window)
        return super().attend(layer, query, key, value, scale, window)


def _mask_difference(model: Model, windows: set[int | None]) -> str | None:
    """Name any layers whose mask differs only on long sequences, which a short probe could not show."""
    config = model.config.get_text_config()
    if not windows:
        return "its forward pass bypasses transformers' attention interface"
    kinds = set(getattr(config, "layer_types", None) or ())
    slides = getattr(config, "sliding_window", None) and (not kinds or "sliding_attention" in kinds)
    return "its attention does not name its sliding window" if slides and windows == {None} else None


def _disagreement(model: Model, prompts: list[list[int]], album: Album | None, paths: Paths) -> str | None:
    """Hold the engine, a packed pass or both against the model's plain forward pass."""
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        return f"it has layers of type {', '.join(sorted(others))}"

    def last_three(logits: Tensor, sequence: list[int]) -> Tensor:
        return logits[-4:-1].float().log_softmax(-1)[range(3), sequence[-3:]].cpu()

    def plain_logits(sequence: list[int]) -> Tensor:
        with padded_inputs(model, album, torch.tensor([sequence], device=model.device)) as inputs:
            return model(**inputs, use_cache=False).logits[0]

    sequences, found = prompts, []
    if paths != "packed":
        completions = NativeEngine(model).generate(prompts, Sampling(3, (), 0.0, album=album))
        sequences = [prompt + completion.token_ids for prompt, completion in zip(prompts, completions, strict=True)]
        found.append(torch.tensor([completion.logprobs for completion in completions]).flatten())
    if paths != "engine":
        probe = _WindowProbe(sequences, model.device, sight=sight_of(model, album))
        probe.windows = set()
        logits = probe.run(model, use_cache=False).logits[0]
        if difference := _mask_difference(model, probe.windows):
            return difference
        found.append(
            torch.cat([last_three(logits[slots], ids) for slots, ids in zip(probe.slots, sequences, strict=True)])
        )
    plain = torch.cat([last_three(plain_logits(sequence), sequence) for sequence in sequences])
    gap = (torch.stack(found) - plain).abs().amax(0).mean().item()
    return (
        None
        if gap <= TOLERANCE[model.get_output_embeddings().weight.dtype]
        else f"its log-probabilities differ by {gap:.3g}"
    )


def probe_tokens(tokenizer: Tokenizer) -> list[int]:
    return tokenizer("Twelve apples and five pears make seventeen")["input_ids"][:12]


def _probe_image(model: Model, codec: PromptCodec) -> tuple[list[int], Album | None]:
    """Return the tokens of a picture, if the model takes any, and have `Sight` learn how the model does."""
    if not codec.imager:
        return [], None
    picture = embedded(Image.linear_gradient("L").resize((96, 64)))
    ids, album = codec.imager.encode(codec.imager.placeholder, [picture]), codec.album([picture])
    assert album
    Sight(base_of(model), album).learn(ids + probe_tokens(codec.tokenizer))
    return ids, album


def why_not_packable(
    model: Model, probe_ids: list[int], paths: Paths = "both", codec: PromptCodec | None = None
) -> str | None:
    """Say why our engine and packed passes cannot serve this model, or None if they agree with it.

    With the `codec` of a model that takes images, they are tried on one.
    """
    with sharded_inference(model), inference(model):
        picture, album = _probe_image(model, codec) if codec else ([], None)
        if album and not Sight(model, album).is_injectable:
            return "its images act in more ways than as embeddings"
        prompts = [picture + probe_ids, picture + probe_ids, probe_ids[:2] + probe_ids[:-5:-1]]
        try:
            return _disagreement(base_of(model), prompts, album, paths)
        except torch.OutOfMemoryError:
            raise
        except UnsupportedModelError as error:
            return str(error)
        except Exception as error:  # an unknown architecture may fail in any way
            return first_line(error)
