"""The sampler, which turns prompts into completions, and the choice of the engine that it uses."""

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

MAX_MEMBERS = 8  # a reply that chooses a set of labels again has room for this many


def _end_tokens(model: Model, codec: PromptCodec) -> tuple[int, ...]:
    """Return every token that the model, its tokenizer or its chat template calls an end."""
    declared = (codec.tokenizer.eos_token_id, model.generation_config.eos_token_id, codec.reply_closer())
    tokens = [token for ids in declared for token in (ids if isinstance(ids, list) else [ids])]
    return tuple(dict.fromkeys(token for token in tokens if token is not None))


def make_sampling(config: SamplingKeys, model: Model, tokenizer: Tokenizer) -> Sampling:
    vocabulary = model.config.get_text_config().vocab_size
    if any(token >= vocabulary for token in config.suppress_tokens):
        raise InputError(f"suppress_tokens: this model's token ids end at {vocabulary - 1}. Remove the larger ones.")
    extra = dict(config.trl_options.get("generation_kwargs") or {})
    if config.trl_options.get("repetition_penalty", 1) != 1:
        extra["repetition_penalty"] = config.trl_options["repetition_penalty"]
    codec = PromptCodec(tokenizer, config)
    # The image placeholder is suppressed, because a sampled one would stand for no image.
    placeholders = (codec.image_processor.token_id,) if codec.image_processor else ()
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
    """A generation engine, with the model, the tokenizer and the settings that rollouts are sampled with."""

    model: Model
    engine: Engine
    sampling: Sampling
    codec: PromptCodec
    why_not_packed: str | None  # why our attention cannot serve the model; None where it can
    keys: EpisodeKeys
    longest_context: int  # the most tokens that still leave room for one more turn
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
        completions = self._generate_with_labels(self.labels, prompts, replace(sampling, watch=None))
        if sampling.watch:  # only now, because a made-up label must not be shown
            sampling.watch(completions[0].token_ids)
        return completions

    def _generate_with_labels(self, labels: LabelSet, prompts: list[list[int]], sampling: Sampling) -> list[Completion]:
        """Sample freely, and have each reply that gives no label choose one."""
        completions = self._generate(prompts, sampling)
        tokenizer = self.codec.tokenizer
        longest_label = max(map(len, tokenizer(list(labels.names))["input_ids"]))
        room = longest_label * (MAX_MEMBERS if labels.takes_several else 2) + 16  # in tokens, for the second choice
        # The text that closes a label depends on whether the answer format is in use, so each case has a grammar.
        for uses_format in (True, False):
            _, closing = labels.opening("", uses_format)
            kept_ids: dict[int, list[int]] = {}  # the part that is kept of each reply that must choose again
            for index, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
                reply = self.text(prompt, completion.token_ids)
                opened = self.codec.decode(prompt, [])
                mentions_format = labels.layout.answer_mark in tokenizer.decode(self.codec.known(prompt)) + reply
                if mentions_format == uses_format and not labels.is_given_in(reply):
                    kept, _ = labels.opening(reply, uses_format)
                    ids = tokenizer.encode(kept.removeprefix(opened), add_special_tokens=False)
                    excess = len(ids) + room - max(sampling.max_tokens, room + 16)
                    kept_ids[index] = ids[max(0, excess) :]
            grammar = Grammar(labels.grammar(closing), tokenizer)
            constrained = replace(sampling, max_tokens=room, grammar=grammar, on_finished=None)
            choices = self._generate([prompts[index] + ids for index, ids in kept_ids.items()], constrained)
            for (index, ids), choice in zip(kept_ids.items(), choices, strict=True):
                logprobs = [0.0] * len(ids) + choice.logprobs if choice.logprobs else choice.logprobs
                completions[index] = Completion(ids + choice.token_ids, logprobs)
        return completions

    def _generate(self, prompts: list[list[int]], sampling: Sampling) -> list[Completion]:
        count = len(prompts)
        most = max(gather_object([count]))
        if not most:
            return []
        # A vLLM server needs the same number of prompts from each rank.
        filler = prompts[0] if prompts else [0]
        prompts = prompts + [filler] * (most - count)

        def generate() -> list[Completion]:
            with nullcontext() if self.engine.name == "vllm" else sharded_inference(self.model), suppress(Stopped):
                completions = self.engine.generate(prompts, sampling)
            stop_together()
            return completions

        padded = self._cache.completions(prompts, sampling, generate) if self._cache else generate()
        return padded[:count]

    def text(self, prompt_ids: list[int], completion_ids: list[int]) -> str:
        """Return a completion's text, without its end token."""
        ids = completion_ids if self.is_cut_off(completion_ids) else completion_ids[:-1]
        return self.codec.decode(prompt_ids, ids)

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
        reason = plan.proofs.prove("vllm", start_vllm)
        if not reason:
            return started[0]
        plan.rollout_engine = without_vllm(config, f"vLLM fails here ({reason})", plan.notes)
        note(plan.notes[-1])
        started.clear()
        gc.collect()
        torch.cuda.empty_cache()
    if plan.rollout_engine == "hf":
        return None
    reason = why_not_native or plan.proofs.prove("native", lambda: prove(NativeEngine(model), False))
    if not reason:
        return NativeEngine(model)
    if config.rollout_engine == "native":
        raise InputError(f"rollout_engine: our engine cannot serve this run: {reason}. Set rollout_engine: hf.")
    note(f"rollout_engine: auto falls back to hf, the model's generate. Our engine cannot serve this run: {reason}.")
    return None


def make_sampler(config: SharedConfig, plan: Plan, model: Model, tokenizer: Tokenizer, trains: bool = False) -> Sampler:
    """Choose an engine by testing it on the loaded model. `trains` says that the weights are going to change."""
    codec = PromptCodec(tokenizer, config)
    sampling = make_sampling(config, model, tokenizer)
    tokenizer = codec.tokenizer
    names = () if config.has_episodes else tuple(config.label_names)
    probes = make_probes(model, codec)
    grammar = probe_grammar(codec) if names or config.agent else None
    why_not_packed = plan.proofs.prove("packed pass", partial(prove_packing, model, probes))

    def prove(engine: Engine, has_own_copy: bool) -> str:
        if not has_own_copy:
            require_own_attention_to_fit(model, probes)
        with awake(engine):
            must_follow_weights = has_own_copy or (trains and config.samples_in_training)
            return prove_engine(engine, model, probes, sampling, grammar, must_follow_weights)

    # Where our engine calls the layers one by one, it shares no code with a packed forward pass,
    # so it may work even if packing does not.
    why_not_native = None if runs_layer_by_layer(base_of(model)) else why_not_packed
    if not why_not_native:
        why_not_native = f"it does not take {', '.join(sampling.extra)}" if sampling.extra else None
    engine = _choose_engine(config, plan, model, prove, why_not_native) or GenerateEngine(model, tokenizer.pad_token_id)
    room = sequence_limit(config, model.config) - config.max_completion_length
    labels = LabelSet(names, config.answer_format, config.has_sets) if names else None
    return Sampler(
        model, engine, sampling, codec, why_not_packed, config.episode_keys, room, load_agent(config), labels
    )
