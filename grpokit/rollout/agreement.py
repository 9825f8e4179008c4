"""The check at start-up that our attention reproduces the model as it is loaded."""

from typing import Any

import torch
from torch import Tensor

from grpokit.errors import first_line
from grpokit.models.packing import PackedRow, layout_attention
from grpokit.rollout.engine import Sampling, inference
from grpokit.rollout.native import NativeEngine

TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.1, torch.bfloat16: 0.25}  # mean gap in log-probability


class _WindowProbe(PackedRow):
    windows: set[int | None]

    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        self.windows.add(window)
        return super().attend(layer, query, key, value, scale, window)


def _structural_obstacle(model: Any, prompt: list[int]) -> str | None:
    """What a short probe could not show: layers whose mask differs only on long sequences."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        return f"it has layers of type {', '.join(sorted(others))}"
    probe = _WindowProbe([prompt], model.device)
    probe.windows = set()
    with layout_attention(model):
        model(input_ids=probe.input_ids, position_ids=probe.position_ids, use_cache=False, grpokit_layout=probe)
    if not probe.windows:
        return "its forward pass bypasses transformers' attention interface"
    slides = getattr(config, "sliding_window", None) and (not kinds or "sliding_attention" in kinds)
    return "its attention does not name its sliding window" if slides and probe.windows == {None} else None


def find_obstacle(model: Any, probe_ids: list[int]) -> str | None:
    """Say why our engine and packed passes cannot serve this model, or None if they agree with it."""
    engine = NativeEngine(model)
    prompts = [probe_ids, probe_ids, probe_ids[:2] + probe_ids[:-5:-1]]
    try:
        with inference(model):
            if obstacle := _structural_obstacle(engine.model, probe_ids[:2]):
                return obstacle
            gaps = []
            for prompt, completion in zip(prompts, engine.generate(prompts, Sampling(3, (), 0.0)), strict=True):
                ids = torch.tensor([prompt + completion.token_ids], device=model.device)
                logprobs = model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)
                expected = logprobs.gather(1, ids[0, len(prompt) :, None])[:, 0].cpu()
                gaps.append((expected - torch.tensor(completion.logprobs)).abs())
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # an unknown architecture may fail in any way
        return first_line(error)
    gap = torch.cat(gaps).mean().item()
    agrees = gap <= TOLERANCE[model.get_input_embeddings().weight.dtype]
    return None if agrees else f"its log-probabilities differ by {gap:.3g}"
