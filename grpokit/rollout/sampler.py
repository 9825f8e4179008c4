"""Prompts in, text out: an engine with its tokenizer and its settings."""

from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial

from accelerate.utils import gather_object

from grpokit.config.groups import SamplingKeys
from grpokit.config.recipe_keys import EpisodeKeys
from grpokit.console import note
from grpokit.data.tokens import PromptCodec
from grpokit.errors import InputError
from grpokit.models.plan import Plan
from grpokit.models.shards import base_of, sharded_inference
from grpokit.models.source import sequence_limit
from grpokit.rollout.agent.function import Agent, load_agent
from grpokit.rollout.agreement import probe_tokens, why_not_packable
from grpokit.rollout.decoder import runs_layer_by_layer
from grpokit.rollout.engine import Completion, Engine, Sampling
from grpokit.rollout.generate import GenerateEngine
from grpokit.rollout.native import NativeEngine
from grpokit.rollout.vllm import VllmEngine
from grpokit.signals import Stopped, stop_together
from grpokit.types import Model, Tokenizer


def _end_tokens(model: Model, codec: PromptCodec) -> tuple[int, ...]:
    """Return every token that the model, its tokenizer or its chat template calls an end."""
    declared = (codec.tokenizer.eos_token_id, model.generation_config.eos_token_id, codec.reply_closer())
    tokens = [token for entry in declared for token in (entry if isinstance(entry, list) else [entry])]
    return tuple(dict.fromkeys(token for token in tokens if token is not None))


def make_sampling(config: SamplingKeys, model: Model, tokenizer: Tokenizer) -> Sampling:
    vocabulary = model.config.get_text_config().vocab_size
    if any(token >= vocabulary for token in config.suppress_tokens):
        raise InputError(f"suppress_tokens: this model's token ids end at {vocabulary - 1}. Remove the larger ones.")
    extra = dict(config.trl_options.get("generation_kwargs") or {})
    if config.trl_options.get("repetition_penalty", 1) != 1:
        extra["repetition_penalty"] = config.trl_options["repetition_penalty"]
    codec = PromptCodec(tokenizer, config)
    placeholders = (codec.imager.token_id,) if codec.imager else ()  # a sampled one would stand for no image
    return Sampling(
        max_tokens=config.max_completion_length,
        end_tokens=_end_tokens(model, codec),
        temperature=config.temperature,
        top_k=config.top_k,
        top_p=config.top_p,
        min_p=config.min_p,
        suppress_tokens=(*config.suppress_tokens, *(token for token in placeholders if token < vocabulary)),
        extra=extra,
    )


@dataclass
class Sampler:
    model: Model
    engine: Engine
    sampling: Sampling
    codec: PromptCodec
    why_not_packed: str | None  # why our attention cannot serve the model; None where it can
    keys: EpisodeKeys
    longest_context: int  # that leaves room for one more turn
    agent: Agent | None = None

    def generate(self, prompts: list[list[int]], sampling: Sampling | None = None) -> list[Completion]:
        """Sample a completion for each prompt. Every rank calls this at the same time, with as many as it has."""
        own, most = len(prompts), max(gather_object([len(prompts)]))
        prompts = prompts + (prompts[:1] or [[0]]) * (most - own)  # a vLLM server needs as many of each rank
        with nullcontext() if self.engine.name == "vllm" else sharded_inference(self.model), suppress(Stopped):
            completions = self.engine.generate(prompts, sampling or self.sampling)
        stop_together()
        return completions[:own]

    def text(self, prompt_ids: list[int], completion_ids: list[int]) -> str:
        return self.codec.decode(prompt_ids, completion_ids if self.is_cut_off(completion_ids) else completion_ids[:-1])

    def is_cut_off(self, completion_ids: list[int]) -> bool:
        return not completion_ids or completion_ids[-1] not in self.sampling.end_tokens


def make_sampler(
    config: SamplingKeys, plan: Plan, model: Model, tokenizer: Tokenizer, vllm_generation: object = None
) -> Sampler:
    """Settle the engine, now that the model can be tried."""
    codec = PromptCodec(tokenizer, config)
    sampling, tokenizer = make_sampling(config, model, tokenizer), codec.tokenizer
    probe, why_not_native = partial(why_not_packable, model, probe_tokens(tokenizer), codec=codec), None
    if hasattr(model, "vllm_engine"):  # inside Unsloth, so our engine is not needed
        reason = probe("packed")
    elif runs_layer_by_layer(base_of(model)):  # the two then share no code, so either may work alone
        reason, why_not_native = probe("packed"), probe("engine")
    else:
        reason = why_not_native = probe("both")
    refusal = why_not_native or (f"it does not take {', '.join(sampling.extra)}" if sampling.extra else None)
    engine: Engine = GenerateEngine(model, tokenizer.pad_token_id)
    if vllm_generation is not None:
        engine = VllmEngine(vllm_generation, sequence_limit(config, model.config), config.recipe_keys.processor_options)
    elif plan.rollout_engine != "hf" and not refusal:
        engine = NativeEngine(model)
    elif config.rollout_engine == "native":
        raise InputError(f"rollout_engine: our engine cannot serve this run: {refusal}. Set rollout_engine: hf.")
    elif plan.rollout_engine != "hf":
        note(
            f"rollout_engine: auto falls back to hf, the model's generate. Our engine cannot serve this run: {refusal}."
        )
    room = sequence_limit(config, model.config) - config.max_completion_length
    return Sampler(model, engine, sampling, codec, reason, config.recipe_keys, room, load_agent(config))
