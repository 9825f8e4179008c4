"""The one frozen base model, and whichever adapter a call puts on it. Only the working thread uses it."""

import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn

from grpokit.config.shared_config import SharedConfig
from grpokit.cpu.fused_layers import fused_layers
from grpokit.errors import InputError
from grpokit.forward.logprobs import pad
from grpokit.forward.micro_batches import plan_examples
from grpokit.forward.packing import PackedRow, layout_attention
from grpokit.models.adapters import LINEAR
from grpokit.models.backends import load_base, make_trainable
from grpokit.models.libraries import captured_output, set_up
from grpokit.models.source import read_model_config, read_tokenizer, sequence_limit
from grpokit.rollout.sampler import make_sampler
from grpokit.service.adapter_state import PREFIX, Adapter, Tensors, are_finite
from grpokit.tokens.examples import example_of

PADDED_ROWS = 8
MAX_LOGITS = 1 << 28  # of a pass, unless max_tokens_per_pass is set: all are held, a few times over


@dataclass(frozen=True)
class Datum:
    tokens: list[int]
    inputs: Tensors  # `target_tokens` is (tokens,), or (tokens, candidates)


class _LogProbsAt(torch.autograd.Function):
    """`logits.log_softmax(-1)[rows, tokens]`, with no further tensor of that size for the backward pass."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        ctx.kept = logits.log_softmax(-1), rows, tokens
        return ctx.kept[0][rows, tokens]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logprobs, rows, tokens = vars(ctx).pop("kept")
        by_row = grad.new_zeros(len(logprobs)).index_add_(0, rows, grad)
        return logprobs.exp_().mul_(-by_row[:, None]).index_put_((rows, tokens), grad, accumulate=True), None, None


class SharedModel:
    def __init__(self, config: SharedConfig) -> None:
        plan = set_up(config)
        self.name, self.device, self._alpha = config.model_name, plan.torch_device, config.lora_alpha
        self.max_length = sequence_limit(config, read_model_config(config))
        with captured_output(config.verbose):
            base = load_base(config, plan)
            paths = [path for path, module in base.named_modules() if type(module).__name__ in LINEAR]
            self._head = next(path for path in paths if base.get_submodule(path) is base.get_output_embeddings())
            self._model = get_peft_model(base, LoraConfig(r=1, target_modules=paths, task_type="CAUSAL_LM"))
        make_trainable(self._model)
        if plan.gradient_checkpointing:
            base.gradient_checkpointing_enable({"use_reentrant": False})
        self._layers = {path: base.get_submodule(path) for path in paths}
        self.vocabulary = base.config.get_text_config().vocab_size
        self._budget = config.max_tokens_per_pass or min(plan.token_budget, MAX_LOGITS // self.vocabulary)
        self.architecture = base.config.model_type
        self.sampler = make_sampler(config, plan, self._model, read_tokenizer(config))

    def new_adapter(self, rank: int, seed: int | None, attention: bool, mlp: bool, head: bool) -> Adapter:
        """Start an adapter as PEFT does, with A uniform and B zero."""
        generator = torch.Generator().manual_seed(secrets.randbits(62) if seed is None else seed)
        weights = {}
        for path, layer in self._layers.items():
            if head if path == self._head else attention if "attn" in path or "attention" in path else mlp:
                a = (2 * torch.rand(rank, layer.in_features, generator=generator) - 1) / layer.in_features**0.5
                weights[f"{PREFIX}{path}.lora_A.weight"] = a.to(self.device)
                weights[f"{PREFIX}{path}.lora_B.weight"] = torch.zeros(layer.out_features, rank, device=self.device)
        if not weights:
            raise InputError("This adapter would have no layer. Set train_attn, train_mlp or train_unembed.")
        return Adapter(weights, rank, self._alpha)

    def use(self, adapter: Adapter | None) -> dict[str, nn.Parameter]:
        """Put an adapter's own tensors into PEFT's layers, with no copy. None leaves the base model."""
        parameters = {name: nn.Parameter(value) for name, value in adapter.weights.items()} if adapter else {}
        for path, layer in self._layers.items():
            a, b = (parameters.get(f"{PREFIX}{path}.lora_{side}.weight") for side in "AB")
            layer._active_adapter = [] if a is None else ["default"]
            if a is not None:
                layer.lora_A["default"].weight, layer.lora_B["default"].weight = a, b
            layer.scaling["default"] = adapter.alpha / adapter.rank if adapter else 0.0
        return parameters

    def _passes(self, data: list[Datum]) -> Iterator[list[int]]:
        # All that rows have in common may be a prompt, which a pass should not have to repeat for each.
        examples = [example_of(datum.tokens[:-1], datum.tokens[-1:]) | {"row": n} for n, datum in enumerate(data)]
        for part in plan_examples(examples, self._budget, PADDED_ROWS if self.sampler.why_not_packed else None):
            yield [example["row"] for example in part]

    def _logprobs(self, data: list[Datum], temperature: float) -> list[Tensor]:
        """Return the log-probabilities of each datum's targets. The model's own head runs; it may have an adapter."""
        sequences = [datum.tokens for datum in data]
        if self.sampler.why_not_packed:  # padded on the right, which no token attends to
            logits = self._model(input_ids=pad(sequences, 0, self.device), use_cache=False).logits
            slots = [
                list(range(row * logits.shape[1], row * logits.shape[1] + len(ids)))
                for row, ids in enumerate(sequences)
            ]
        else:
            row = PackedRow(sequences, self.device)
            logits, slots = row.run(self._model, use_cache=False).logits, row.slots
        logits = logits.float() if temperature == 1 else logits.float() / temperature
        targets = [datum.inputs["target_tokens"].to(self.device) for datum in data]
        places = [
            each.new_tensor(own).repeat_interleave(each[0].numel()) for own, each in zip(slots, targets, strict=True)
        ]
        found = _LogProbsAt.apply(
            logits.flatten(0, 1), torch.cat(places), torch.cat([each.flatten() for each in targets])
        )
        return [own.view_as(each) for own, each in zip(found.split(list(map(len, places))), targets, strict=True)]

    def run(
        self,
        adapter: Adapter | None,
        data: list[Datum],
        loss: Callable[[Tensor, Mapping[str, Tensor]], Tensor] | None = None,
        backward: bool = False,
        temperature: float = 1.0,
    ) -> tuple[list[Tensor], float, Tensors]:
        """Return each datum's log-probabilities, the summed loss, and if asked, the adapter's gradient."""
        parameters, total = self.use(adapter), 0.0
        found: dict[int, Tensor] = {}
        self._model.train(backward and self._model.is_gradient_checkpointing)  # which needs that mode
        attention = nullcontext() if self.sampler.why_not_packed else layout_attention(self._model)
        with torch.set_grad_enabled(backward), attention, fused_layers(self._model):
            for rows in self._passes(data):
                logprobs = dict(zip(rows, self._logprobs([data[row] for row in rows], temperature), strict=True))
                if loss:
                    value = torch.stack([loss(own, data[row].inputs) for row, own in logprobs.items()]).sum()
                    total += value.item()
                    if backward:
                        value.backward()
                found |= {row: own.detach().cpu() for row, own in logprobs.items()}
        gradients = {
            name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in parameters.items() if backward
        }
        if not are_finite(gradients | {"loss": torch.tensor(total, device=self.device)}):
            raise InputError("The loss or its gradient is not finite, so nothing was added. Check loss_fn_inputs.")
        return [found[row] for row in range(len(data))], total, gradients
