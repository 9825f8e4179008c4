"""vLLM, as TRL runs it: colocated, or inside Unsloth's `fast_inference`."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from copy import copy
from functools import cache
from typing import Any, Self

from accelerate import Accelerator
from accelerate.utils import gather_object

from grpokit.config.keys import SharedConfig
from grpokit.console import note
from grpokit.data.album import Album
from grpokit.errors import InputError
from grpokit.models.image_tokens import is_image, marks_in
from grpokit.models.libraries import captured_output
from grpokit.models.plan import WITHOUT_VLLM
from grpokit.models.source import explained_vllm_start, sequence_limit
from grpokit.models.weights import checkpoint_weights, weights_version
from grpokit.rollout.engine import Completion, Sampling
from grpokit.types import Model, Tokenizer
from grpokit.upstream.overrides import (
    can_report_unfiltered,
    passing_processor_options,
    reporting_unfiltered,
    send_lora_request,
    send_weights_from,
)
from grpokit.upstream.workarounds import lora_request


def start_vllm(config: SharedConfig, accelerator: Accelerator, model: Model, tokenizer: Tokenizer) -> object:
    """Start vLLM as TRL's `GRPOTrainer` does, for the trainers that do not."""
    from trl.generation.vllm_generation import VLLMGeneration

    with captured_output(config.verbose), explained_vllm_start():
        return VLLMGeneration(
            model,
            accelerator,
            tokenizer,
            mode="server" if config.vllm_server_base_url else "colocate",
            server_base_url=config.vllm_server_base_url,
            gpu_memory_utilization=config.gpu_memory_utilization,
            max_model_length=sequence_limit(config, model.config),
            max_num_seqs=config.per_device_train_batch_size * config.gradient_accumulation_steps,
            trust_remote_code=config.trust_remote_code,
        )


class VllmEngine:
    name = "vllm"

    def __init__(self, generation: Any, context: int, processor_options: Mapping[str, object] | None = None) -> None:
        """`generation` is TRL's `VLLMGeneration`, and `context` the longest sequence that the run may hold."""
        self._generation, self._processor_options = generation, processor_options or {}
        self._sent_version: list[int] | None = None
        self._llm: object = getattr(generation, "llm", None)  # None with a server
        self.is_server, self._follows_weights = self._llm is None, True
        self._is_unsloths = getattr(generation, "unsloth_fast_inference_lora", False)
        if self._is_unsloths:
            settings = generation.llm.llm_engine.vllm_config.model_config
            generation.enable_sleep_mode = settings.enable_sleep_mode  # Unsloth's standby
            if settings.max_model_len < context:
                raise InputError(
                    f"vLLM has room for {settings.max_model_len:,} tokens a sequence, and this run needs {context:,}. "
                    f"Raise gpu_memory_utilization, or lower max_seq_length. {WITHOUT_VLLM}"
                )

    def _send_weights(self) -> None:
        """Send each version of the policy once. It looks at the weights, so no step or resume can leave them stale."""
        generation, version = self._generation, weights_version(self._generation.model)
        if any(gather_object([version != self._sent_version])):
            if self._is_unsloths:
                send_lora_request(generation, lora_request(generation.model))
            else:
                send_weights_from(generation, lambda: checkpoint_weights(generation.model))
            generation.sync_weights()
            self._sent_version = version

    def as_of_now(self) -> Self:
        """Return an engine that has the present weights and never reads the model again, for a thread to use."""
        self._send_weights()
        engine = copy(self)
        engine._follows_weights = False
        return engine

    def _generate(self, prompts: Sequence[Sequence[int]], album: Album | None) -> tuple[list[Any], list[Any]]:
        if not album:
            return self._generation.generate(list(map(list, prompts)), None, num_generations=1)[1:3]
        opened = cache(album.images)
        images = [opened(tuple(marks_in(ids))) or None for ids in prompts]
        known = [[album.token_id if is_image(token) else token for token in ids] for ids in prompts]
        given = known if self.is_server else list(map(album.collapsed, prompts))  # vLLM would expand them again
        with passing_processor_options(self._llm, self._processor_options):
            read, token_ids, logprobs, _ = self._generation.generate(given, images, num_generations=1)
        if list(map(list, read)) != known:
            raise InputError(f"vLLM makes other tokens of an image than the model's processor does. {WITHOUT_VLLM}")
        return token_ids, logprobs

    def generate(self, prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[Completion]:
        if self._follows_weights:
            self._send_weights()
        # vLLM reports log-probabilities after its filters, and the trainer's know of none.
        unfilters = sampling.filters and sampling.temperature > 0 and can_report_unfiltered(self._llm)
        is_unknown = sampling.grammar or (sampling.filters and not unfilters)  # a grammar's mask comes before all else
        if is_unknown and sampling.temperature:
            _note_no_gap()
        self._generation.generation_kwargs = {  # these override TRL's own sampling parameters
            "max_tokens": sampling.max_tokens,
            "stop_token_ids": list(sampling.end_tokens),
            "temperature": 1.0 if unfilters else sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repetition_penalty": 1.0,
            "logit_bias": dict.fromkeys(sampling.suppress_tokens, -100.0) or None,  # the lowest that vLLM takes
            **({"structured_outputs": {"grammar": sampling.grammar.text}} if sampling.grammar else {}),
            **sampling.extra,
        }
        with reporting_unfiltered(self._llm, sampling.temperature) if unfilters else nullcontext():
            token_ids, logprobs = self._generate(prompts, sampling.album)
        values = ([math.nan if best is None else best for best, *_ in row] for row in logprobs)
        trimmed = (sampling.trim(list(ids)) for ids in token_ids)  # vLLM knows nothing of `holds_stop`
        return [
            Completion(ids, None if is_unknown else row[: len(ids)]) for ids, row in zip(trimmed, values, strict=True)
        ]


@cache
def _note_no_gap() -> None:
    note("This vLLM reports log-probabilities only after a grammar, top_k and its kin, so no gap is corrected there.")
