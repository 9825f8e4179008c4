"""Prompts in, text out: an engine with its tokenizer and its settings."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from accelerate.utils import gather_object

from grpokit.config.key_groups import SamplingKeys
from grpokit.config.recipe_keys import EpisodeKeys
from grpokit.config.shared_config import SharedConfig
from grpokit.console import note
from grpokit.engines.completion_cache import CompletionCache
from grpokit.engines.decoder import runs_layer_by_layer
from grpokit.engines.engine_proofs import (
    make_probes,
    probe_grammar,
    prove_engine,
    prove_packing,
    require_own_attention_to_fit,
)
from grpokit.engines.generate import GenerateEngine
from grpokit.engines.grammar import Grammar
from grpokit.engines.interface import Completion, Engine, Sampling
from grpokit.engines.native import NativeEngine
from grpokit.engines.vllm import VllmEngine, awake
from grpokit.errors import InputError
from grpokit.models.plan import Plan, without_vllm
from grpokit.models.shards import sharded_inference
from grpokit.models.source import sequence_limit
from grpokit.rollout.agent_workers.function import Agent, load_agent
from grpokit.rollout.label_constraint import LabelSet
from grpokit.signals import Stopped, stop_together
from grpokit.tokens.chat_template import PromptCodec
from grpokit.types import Model, Tokenizer
from grpokit.upstream.model_parts import base_of, is_sharded

MAX_MEMBERS = 8  # of a set of labels that is chosen again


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
    placeholders = (
        (codec.image_processor.token_id,) if codec.image_processor else ()
    )  # a sampled one would stand for no image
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
    labels: LabelSet | None = None
    _cache: CompletionCache | None = None

    @contextmanager
    def cached(self) -> Iterator[None]:
        """Take greedy completions from the disk where it has them. The weights must not change meanwhile."""
        self._cache = None if is_sharded(self.model) else CompletionCache(self.model, self.engine.name)
        try:
            yield
        finally:
            self._cache = None

    def generate(self, prompts: list[list[int]], sampling: Sampling | None = None) -> list[Completion]:
        """Sample a completion for each prompt. Every rank calls this at the same time, with as many as it has."""
        sampling = sampling or self.sampling
        if not (sampling.holds_to_labels and self.labels):
            return self._generate(prompts, sampling)
        completions = self._held_to(self.labels, prompts, replace(sampling, watch=None))
        if sampling.watch:  # only now, because a made-up label must not be shown
            sampling.watch(completions[0].token_ids)
        return completions

    def _held_to(self, labels: LabelSet, prompts: list[list[int]], sampling: Sampling) -> list[Completion]:
        """Sample freely, and have each reply that gives no label choose one."""
        completions, tokenizer = self._generate(prompts, sampling), self.codec.tokenizer
        room = (
            max(map(len, tokenizer(list(labels.names))["input_ids"])) * (MAX_MEMBERS if labels.takes_several else 2)
            + 16
        )
        for uses_format in (True, False):
            begun, closing = {}, labels.opening("", uses_format)[1]
            for index, (prompt, done) in enumerate(zip(prompts, completions, strict=True)):
                reply, opened = self.text(prompt, done.token_ids), self.codec.decode(prompt, [])
                is_told = labels.layout.answer_mark in tokenizer.decode(self.codec.known(prompt)) + reply
                if is_told == uses_format and not labels.is_given_in(reply):
                    kept = labels.opening(reply, uses_format)[0].removeprefix(opened)
                    ids = tokenizer.encode(kept, add_special_tokens=False)
                    begun[index] = ids[max(0, len(ids) + room - max(sampling.max_tokens, room + 16)) :]
            grammar = Grammar(labels.grammar(closing), tokenizer)
            held = replace(sampling, max_tokens=room, grammar=grammar, on_finished=None)
            chosen = self._generate([prompts[index] + ids for index, ids in begun.items()], held)
            for (index, ids), done in zip(begun.items(), chosen, strict=True):
                completions[index] = Completion(
                    ids + done.token_ids, done.logprobs and [0.0] * len(ids) + done.logprobs
                )
        return completions

    def _generate(self, prompts: list[list[int]], sampling: Sampling) -> list[Completion]:
        own, most = len(prompts), max(gather_object([len(prompts)]))
        if not most:
            return []
        prompts = prompts + (prompts[:1] or [[0]]) * (most - own)  # a vLLM server needs as many of each rank

        def generate() -> list[Completion]:
            with nullcontext() if self.engine.name == "vllm" else sharded_inference(self.model), suppress(Stopped):
                completions = self.engine.generate(prompts, sampling)
            stop_together()
            return completions

        return (self._cache.completions(prompts, sampling, generate) if self._cache else generate())[:own]

    def text(self, prompt_ids: list[int], completion_ids: list[int]) -> str:
        return self.codec.decode(prompt_ids, completion_ids if self.is_cut_off(completion_ids) else completion_ids[:-1])

    def is_cut_off(self, completion_ids: list[int]) -> bool:
        return not completion_ids or completion_ids[-1] not in self.sampling.end_tokens


def _choose_engine(
    config: SharedConfig, plan: Plan, model: Model, prove: Callable[[Engine, bool], str], why_not_native: str | None
) -> Engine | None:
    """Return the first engine in the plan that passes its proof, or None where only the model's `generate` is left."""
    started: list[Engine] = []

    def start_vllm() -> str:
        started.append(VllmEngine(config, model))
        return prove(started[0], True)

    if plan.rollout_engine == "vllm":
        if not (reason := plan.proofs.prove("vllm", start_vllm)):
            return started[0]
        plan.rollout_engine = without_vllm(config, f"vLLM fails here ({reason})", plan.notes)
        note(plan.notes[-1])
        started.clear()
        gc.collect()
        torch.cuda.empty_cache()
    if plan.rollout_engine == "hf":
        return None
    if not (reason := why_not_native or plan.proofs.prove("native", lambda: prove(NativeEngine(model), False))):
        return NativeEngine(model)
    if config.rollout_engine == "native":
        raise InputError(f"rollout_engine: our engine cannot serve this run: {reason}. Set rollout_engine: hf.")
    note(f"rollout_engine: auto falls back to hf, the model's generate. Our engine cannot serve this run: {reason}.")
    return None


def make_sampler(config: SharedConfig, plan: Plan, model: Model, tokenizer: Tokenizer, trains: bool = False) -> Sampler:
    """Settle the engine, now that the model can be tried. With `trains`, the weights will change under it."""
    codec = PromptCodec(tokenizer, config)
    sampling, tokenizer = make_sampling(config, model, tokenizer), codec.tokenizer
    names = () if config.has_episodes else tuple(config.label_names)
    probes, grammar = make_probes(model, codec), probe_grammar(codec) if names or config.agent else None
    why_not_packed = plan.proofs.prove("packed pass", partial(prove_packing, model, probes))

    def prove(engine: Engine, has_own_copy: bool) -> str:
        if not has_own_copy:
            require_own_attention_to_fit(model, probes)
        with awake(engine):
            follows = has_own_copy or (trains and config.samples_in_training)
            return prove_engine(engine, model, probes, sampling, grammar, follows)

    # Where our engine calls the layers one by one, it shares no code with a packed pass, and may work alone.
    why_not_native = None if runs_layer_by_layer(base_of(model)) else why_not_packed
    why_not_native = why_not_native or (f"it does not take {', '.join(sampling.extra)}" if sampling.extra else None)
    engine = _choose_engine(config, plan, model, prove, why_not_native) or GenerateEngine(model, tokenizer.pad_token_id)
    room = sequence_limit(config, model.config) - config.max_completion_length
    labels = LabelSet(names, config.answer_format, config.has_sets) if names else None
    return Sampler(
        model, engine, sampling, codec, why_not_packed, config.episode_keys, room, load_agent(config), labels
    )
