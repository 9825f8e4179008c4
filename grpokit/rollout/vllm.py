"""vLLM, as TRL runs it: colocated, or inside Unsloth's `fast_inference`."""

import math
from collections.abc import Sequence
from typing import Any

from grpokit.config.keys import SharedConfig
from grpokit.models.libraries import captured_output
from grpokit.models.source import explained_vllm_start
from grpokit.rollout.engine import Completion, Sampling
from grpokit.types import Model, Tokenizer
from grpokit.upstream.overrides import send_weights_from
from grpokit.upstream.workarounds import merged_weights


def start_vllm(config: SharedConfig, accelerator: Any, model: Model, tokenizer: Tokenizer) -> Any:
    """As TRL's `GRPOTrainer` does, for the trainers that do not."""
    from trl.generation.vllm_generation import VLLMGeneration

    with captured_output(config.verbose), explained_vllm_start():
        return VLLMGeneration(
            model,
            accelerator,
            tokenizer,
            mode="server" if config.vllm_server_base_url else "colocate",
            server_base_url=config.vllm_server_base_url,
            gpu_memory_utilization=config.gpu_memory_utilization,
            max_model_length=config.max_seq_length,
            max_num_seqs=config.per_device_train_batch_size * config.gradient_accumulation_steps,
            trust_remote_code=config.trust_remote_code,
        )


class VllmEngine:
    name = "vllm"

    def __init__(self, generation: Any) -> None:
        self._generation = generation  # TRL's VLLMGeneration

    def generate(self, prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[Completion]:
        generation = self._generation
        send_weights_from(generation, lambda: merged_weights(generation.model))
        generation.sync_weights()  # every time, so that neither a step nor a resume leaves it stale
        generation.generation_kwargs = {  # these override TRL's own sampling parameters
            "max_tokens": sampling.max_tokens,
            "stop_token_ids": list(sampling.end_tokens),
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repetition_penalty": 1.0,
            "logit_bias": dict.fromkeys(sampling.suppress_tokens, -100.0) or None,  # the lowest that vLLM takes
            **sampling.extra,
        }
        _, token_ids, logprobs, _ = generation.generate(
            prompts=[list(ids) for ids in prompts], images=None, num_generations=1
        )
        return [
            Completion(list(ids), [math.nan if best is None else best for best, *_ in row])
            for ids, row in zip(token_ids, logprobs, strict=True)
        ]
