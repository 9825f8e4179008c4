"""The fallback engine: the model's own `generate`."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from grpokit.engines.interface import STOP_WINDOW, Completion, Sampling, inference
from grpokit.errors import InputError
from grpokit.forward.vision_features import padded_inputs
from grpokit.signals import stop_if_asked
from grpokit.types import Model
from grpokit.upstream.model_parts import base_of

MAX_ROWS = 32


class GenerateEngine:
    """The engine that samples with transformers' `generate`, in batches that are padded on the left."""

    name = "hf"

    def __init__(self, model: Model, pad_token_id: int) -> None:
        self.model = model
        self._pad = pad_token_id

    def generate(self, prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[Completion]:
        options: dict[str, Any] = {"do_sample": False}
        if sampling.temperature:
            options = {"do_sample": True, "temperature": sampling.temperature, "top_p": sampling.top_p}
            options |= {"top_k": max(sampling.top_k, 0), "min_p": sampling.min_p or None}
        options |= {
            "max_new_tokens": sampling.max_tokens,
            "eos_token_id": list(sampling.end_tokens) or None,
            "pad_token_id": self._pad,
            "suppress_tokens": list(sampling.suppress_tokens) or None,
            "use_cache": True,
            "remove_invalid_values": True,  # on a GPU, sampling from NaN would end the process
            "disable_compile": True,
        }
        refused = set(sampling.extra) & {*options, "stop_strings", "num_return_sequences"}
        if refused:
            raise InputError(f"trl_options: generation_kwargs cannot set {', '.join(sorted(refused))}. Remove it.")
        settings = GenerationConfig(**options | sampling.extra)
        # `generate` fills whatever is unset from the model's own defaults, such as a repetition penalty.
        base = base_of(self.model)
        defaults = base.generation_config
        base.generation_config = settings
        try:
            with inference(self.model):
                batches = (prompts[start : start + MAX_ROWS] for start in range(0, len(prompts), MAX_ROWS))
                return [completion for batch in batches for completion in self._batch(batch, settings, sampling)]
        finally:
            base.generation_config = defaults

    def _batch(
        self, prompts: Sequence[Sequence[int]], settings: GenerationConfig, sampling: Sampling
    ) -> list[Completion]:
        width = max(map(len, prompts))
        device = self.model.device
        input_ids = torch.tensor([[self._pad] * (width - len(ids)) + list(ids) for ids in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=device)

        logits: list[torch.Tensor] = []  # of the latest token, before `generate` filters them
        logprobs: list[torch.Tensor] = []

        def keep_logits(module: object, inputs: object, output: Any) -> None:
            logits[:] = [output.logits[:, -1].float() / (sampling.temperature or 1)]

        def after_each_token(ids: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
            stop_if_asked()
            if logits and len(ids) == len(prompts):  # not under a beam search
                logprobs.append(logits.pop().log_softmax(-1).gather(1, ids[:, -1:]))
            if sampling.watch:
                sampling.watch(ids[0, width:].tolist())
            if not sampling.holds_stop:
                return ids.new_tensor([0] * len(ids)).bool()
            recent = ids[:, width:][:, -STOP_WINDOW:]
            return ids.new_tensor([sampling.holds_stop(row) for row in recent.tolist()]).bool()

        guide = sampling.guide()

        def guided(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            if not guide:
                return scores
            return scores.masked_fill(guide.forbidden(ids[:, width:].tolist(), scores), -torch.inf)

        with (
            base_of(self.model).register_forward_hook(keep_logits),
            padded_inputs(self.model, sampling.image_batch, input_ids) as inputs,
        ):
            output = self.model.generate(
                **inputs,
                attention_mask=mask,
                generation_config=settings,
                logits_processor=[guided],
                stopping_criteria=[after_each_token],
                synced_gpus=False,  # `sharded_inference` keeps the ranks in step
            )
        trimmed = map(sampling.trim, output[:, width:].tolist())
        if len(logprobs) != output.shape[1] - width:
            return [Completion(ids) for ids in trimmed]
        pairs = zip(trimmed, torch.cat(logprobs, 1).tolist(), strict=True)
        return [Completion(ids, row[: len(ids)]) for ids, row in pairs]
