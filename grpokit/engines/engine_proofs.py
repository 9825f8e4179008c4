"""The checks, run as the model loads, that an engine and a packed forward pass reproduce the plain forward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import torch
from PIL import Image
from torch import Tensor

from grpokit.data.images import embedded
from grpokit.engines.grammar import Grammar
from grpokit.engines.interface import Engine, Sampling, inference
from grpokit.engines.output_constraints import FOR_LLGUIDANCE
from grpokit.forward.packing import PackedRow
from grpokit.forward.vision_features import VisionFeatures, padded_inputs, vision_features_of
from grpokit.models.proofs import ProofError
from grpokit.models.shards import sharded_inference
from grpokit.tokens.chat_template import PromptCodec
from grpokit.tokens.image_processor import ImageBatch
from grpokit.types import Model
from grpokit.upstream.model_parts import base_of, is_sharded

PROBE_TEXT = "Twelve apples and five pears make seventeen"
NEW_TOKENS = 3
# These two are in log-probability for each token. TOLERANCE is the largest mean gap that is accepted, and MOVE is
# the effect that a trial change of the trained weights should have.
TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.1, torch.bfloat16: 0.25}
# A forward pass in 16 bits itself rounds away half of a move of 0.3, and no two engines do so alike.
MOVE = {torch.float32: 0.02, torch.float16: 2.0, torch.bfloat16: 2.0}
MAX_LAG = 0.4  # the share of that effect by which a sampler may miss it


@dataclass(frozen=True)
class Probe:
    """A few short prompts of one length, of which some start alike."""

    prompts: list[list[int]]
    image_batch: ImageBatch | None = None


def make_probes(model: Model, codec: PromptCodec) -> list[Probe]:
    """Return a probe of text, and one with an image if the run takes any, which also calibrates `VisionFeatures`."""
    ids = codec.tokenizer(PROBE_TEXT)["input_ids"][:12]
    jumbled = [ids[:start] + ids[start:][::-1] for start in range(4)]  # so that the model is unsure what follows
    probes = [Probe([ids, ids, *jumbled])]
    if codec.image_processor:
        picture = embedded(Image.linear_gradient("L").resize((96, 64)))
        image_ids = codec.image_processor.encode(codec.image_processor.placeholder, [picture])
        image_batch = codec.image_batch([picture])
        assert image_batch
        with sharded_inference(model), inference(model):
            VisionFeatures(base_of(model), image_batch).learn(image_ids + ids)
        probes.append(Probe([image_ids + ids, image_ids + jumbled[2]], image_batch))
    return probes


def _dtype(model: Model) -> torch.dtype:
    return model.get_output_embeddings().weight.dtype


def _plain_logprobs(
    model: Model, sequences: list[list[int]], image_batch: ImageBatch | None, temperature: float = 1
) -> Tensor:
    """Return the log-probabilities of each sequence's last few tokens. The sequences have one length."""
    ids = torch.tensor(sequences, device=model.device)
    is_16_bit = _dtype(model) != torch.float32
    with (
        sharded_inference(model),
        torch.autocast("cuda", _dtype(model)) if ids.is_cuda and is_16_bit else nullcontext(),
        padded_inputs(base_of(model), image_batch, ids) as inputs,
    ):
        logits = base_of(model)(**inputs, use_cache=False).logits[:, -NEW_TOKENS - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1).gather(2, ids[:, -NEW_TOKENS:, None])[..., 0].cpu()


def _require_close(gaps: Tensor, tolerance: float, where: str = "") -> float:
    gap = gaps.abs().mean().item()
    if not gap <= tolerance:  # written so that NaN fails too
        raise ProofError(f"its log-probabilities differ from the plain pass's by {gap:.2g}{where}")
    return gap


class _WindowProbe(PackedRow):
    """A packed row that records the sliding windows which the model's layers ask for."""

    windows: set[int | None]

    def attend(
        self, layer: object, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        self.windows.add(window)
        return super().attend(layer, query, key, value, scale, window)


def require_own_attention_to_fit(model: Model, probes: list[Probe]) -> None:
    """Refuse a model that mixes its tokens by other means than attention, which a short probe might not show."""
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise ProofError(f"it has layers of type {', '.join(sorted(others))}")
    if any(probe.image_batch and not VisionFeatures(model, probe.image_batch).is_injectable for probe in probes):
        raise ProofError("its images act in more ways than as embeddings")


def _require_named_windows(model: Model, windows: set[int | None]) -> None:
    """Refuse layers whose mask differs only on long sequences."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    slides = getattr(config, "sliding_window", None) and (not kinds or "sliding_attention" in kinds)
    if not windows:
        raise ProofError("its forward pass bypasses transformers' attention interface")
    if slides and windows == {None}:
        raise ProofError("its attention does not name its sliding window")


def prove_packing(model: Model, probes: list[Probe]) -> str:
    """Compare a packed forward pass with the plain one."""
    require_own_attention_to_fit(model, probes)
    gaps = []
    for probe in probes:
        with inference(model):
            with sharded_inference(model):
                vision_features = vision_features_of(base_of(model), probe.image_batch)
                row = _WindowProbe(probe.prompts, model.device, vision_features=vision_features)
                row.windows = set()
                logits = row.run(base_of(model), use_cache=False).logits[0]
            _require_named_windows(model, row.windows)
            slots = torch.tensor(row.slots)[:, -NEW_TOKENS - 1 : -1]
            ids = torch.tensor(probe.prompts)[:, -NEW_TOKENS:]
            packed = logits[slots].float().log_softmax(-1).cpu().gather(2, ids[..., None])[..., 0]
            plain = _plain_logprobs(model, probe.prompts, probe.image_batch)
        gaps.append(_require_close(packed - plain, TOLERANCE[_dtype(model)]))
    return f"gap {max(gaps):.2g}"


def _sample(engine: Engine, model: Model, probe: Probe, sampling: Sampling) -> tuple[list[list[int]], Tensor]:
    """Return the sampled sequences, and how far the engine's log-probabilities lie above the plain forward pass's."""
    with nullcontext() if engine.name == "vllm" else sharded_inference(model):
        completions = engine.generate(probe.prompts, replace(sampling, image_batch=probe.image_batch))
    sequences = [prompt + completion.token_ids for prompt, completion in zip(probe.prompts, completions, strict=True)]
    with inference(model):
        plain = _plain_logprobs(model, sequences, probe.image_batch, sampling.temperature or 1)
    if completions[0].logprobs is None:  # an engine that reports none reports no wrong ones
        return sequences, torch.zeros_like(plain)
    return sequences, torch.tensor([completion.logprobs for completion in completions]) - plain


@contextmanager
def _nudged(model: Model, logprobs: Callable[[], Tensor], wanted: float) -> Iterator[float]:
    """Change the trained weights so that these log-probabilities fall by about `wanted`, and provide how far they do.

    The change follows the gradient's sign, as Adam's first step does. So it is far smaller in each weight than a random
    one of the same effect.
    """
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not hasattr(model, "peft_config"):
        trained = trained[-1:]
    saved = [parameter.detach().clone() for parameter in trained]
    try:
        with inference(model), torch.enable_grad():
            before = logprobs().mean()
            before.backward()
        moved = [(parameter, parameter.grad) for parameter in trained if parameter.grad is not None]
        l1_norm = float(sum(gradient.abs().sum(dtype=torch.float32) for _, gradient in moved))
        step = wanted / max(1e-9, l1_norm)
        with inference(model):
            for _ in range(3):  # rounding may swallow much of a step
                for parameter, gradient in moved:
                    parameter.add_(gradient.sign(), alpha=-step)
                move = abs(float(logprobs().mean() - before))
                if move > 0.7 * wanted:
                    break
        yield move
    finally:
        model.zero_grad()
        with torch.no_grad():
            for parameter, value in zip(trained, saved, strict=True):
                parameter.copy_(value)


def _prove_following(engine: Engine, model: Model, probe: Probe, sequences: list[list[int]], gaps: Tensor) -> str:
    """Change the adapter a little. The engine's log-probabilities must move as the model's do, and move back."""
    greedy = Sampling(NEW_TOKENS, (), temperature=0.0)
    wanted = MOVE[_dtype(model)]

    def change_in_gap() -> Tensor:
        _, new_gaps = _sample(engine, model, probe, greedy)
        return new_gaps.mean() - gaps.mean()

    with _nudged(model, lambda: _plain_logprobs(model, sequences, probe.image_batch), wanted) as move:
        lags = {"a change of the weights": change_in_gap()}
    lags["the weights back"] = change_in_gap()
    for what, lag in lags.items():
        if not abs(lag) <= MAX_LAG * max(move, TOLERANCE[_dtype(model)]):
            raise ProofError(f"it does not follow {what}: of a move of {move:.2g} a token, it misses {abs(lag):.2g}")
    return f"it follows a move of {move:.2g} to within {max(map(abs, lags.values())):.2g}"


def prove_engine(
    engine: Engine, model: Model, probes: list[Probe], sampling: Sampling, grammar: Grammar | None, follows: bool
) -> str:
    """Compare an engine's greedy log-probabilities with those of the plain forward pass.

    With `follows`, compare them under the run's filters and a grammar too, where it has those. The engine must then
    also follow a change of the weights, unless they are sharded: those have no gradient yet to change them by.
    """
    tolerance = TOLERANCE[_dtype(model)]
    greedy = Sampling(NEW_TOKENS, (), temperature=0.0)
    gaps = []
    findings = []
    for probe in probes:
        sequences, signed_gaps = _sample(engine, model, probe, greedy)
        gaps.append(_require_close(signed_gaps, tolerance, " with an image" if probe.image_batch else ""))
        if follows and not is_sharded(model):
            findings.append(_prove_following(engine, model, probe, sequences, signed_gaps))

    variants = {}
    if follows and sampling.filters and sampling.temperature:
        variants["a filter"] = replace(greedy, temperature=sampling.temperature, top_k=1)
    if follows and grammar:
        variants["a grammar"] = replace(greedy, grammar=grammar)
    for name, variant in variants.items():
        _, signed_gaps = _sample(engine, model, probes[0], variant)
        # A temperature below 1 magnifies every gap.
        gaps.append(_require_close(signed_gaps, tolerance / min(1, variant.temperature or 1), f" under {name}"))
    return "; ".join([f"gap {max(gaps):.2g}", *findings[-1:]])


def probe_grammar(codec: PromptCodec) -> Grammar:
    """Return a grammar that allows only tokens which a model would hardly choose."""
    return Grammar(f"start: /[xq]{{400,}}/\n{FOR_LLGUIDANCE}", codec.tokenizer)
