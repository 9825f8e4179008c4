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
# The most logits of a micro-batch, unless max_tokens_per_pass is set. All are held in memory, a few times over.
MAX_LOGITS = 1 << 28


@dataclass(frozen=True)
class Datum:
    """One sequence of a call, with the tensors that its loss takes."""

    tokens: list[int]
    inputs: Tensors  # `target_tokens` is (tokens,), or (tokens, candidates)


class _LogProbsAt(torch.autograd.Function):
    """An autograd function for `logits.log_softmax(-1)[rows, tokens]`.

    Its backward pass works in place, so it needs no further tensor of the size of the logits.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        ctx.kept = logits.log_softmax(-1), rows, tokens
        return ctx.kept[0][rows, tokens]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logprobs, rows, tokens = vars(ctx).pop("kept")
        grad_by_row = grad.new_zeros(len(logprobs)).index_add_(0, rows, grad)
        grad_logits = logprobs.exp_().mul_(-grad_by_row[:, None])
        grad_logits.index_put_((rows, tokens), grad, accumulate=True)
        return grad_logits, None, None


class SharedModel:
    """The frozen base model that all runs share, with LoRA layers into which any adapter can be put."""

    def __init__(self, config: SharedConfig) -> None:
        plan = set_up(config)
        self.name = config.model_name
        self.device = plan.torch_device
        self._alpha = config.lora_alpha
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
            if path == self._head:
                is_trained = head
            elif "attn" in path or "attention" in path:
                is_trained = attention
            else:
                is_trained = mlp
            if is_trained:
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

    def _micro_batches(self, data: list[Datum]) -> Iterator[list[int]]:
        """Split the data into micro-batches, and yield the indices of each one's data."""
        # All but the last token counts as the prompt, so that a micro-batch need not repeat a shared prefix.
        examples = [
            example_of(datum.tokens[:-1], datum.tokens[-1:]) | {"row": index} for index, datum in enumerate(data)
        ]
        most_rows = PADDED_ROWS if self.sampler.why_not_packed else None
        for micro_batch in plan_examples(examples, self._budget, most_rows):
            yield [example["row"] for example in micro_batch]

    def _logprobs(self, data: list[Datum], temperature: float) -> list[Tensor]:
        """Return the log-probabilities of each datum's targets. The model's own head runs; it may have an adapter."""
        sequences = [datum.tokens for datum in data]
        if self.sampler.why_not_packed:  # padded on the right, which no token attends to
            logits = self._model(input_ids=pad(sequences, 0, self.device), use_cache=False).logits
            width = logits.shape[1]
            slots = [list(range(row * width, row * width + len(ids))) for row, ids in enumerate(sequences)]
        else:
            packed = PackedRow(sequences, self.device)
            logits = packed.run(self._model, use_cache=False).logits
            slots = packed.slots
        logits = logits.float() if temperature == 1 else logits.float() / temperature
        targets = [datum.inputs["target_tokens"].to(self.device) for datum in data]
        # Each target is read from a row of the flattened logits. The candidates for one token share a row.
        logit_rows = [
            target.new_tensor(datum_slots).repeat_interleave(target[0].numel())
            for datum_slots, target in zip(slots, targets, strict=True)
        ]
        flat_targets = torch.cat([target.flatten() for target in targets])
        flat_logprobs = _LogProbsAt.apply(logits.flatten(0, 1), torch.cat(logit_rows), flat_targets)
        by_datum = flat_logprobs.split([len(rows) for rows in logit_rows])
        return [logprobs.view_as(target) for logprobs, target in zip(by_datum, targets, strict=True)]

    def run(
        self,
        adapter: Adapter | None,
        data: list[Datum],
        loss: Callable[[Tensor, Mapping[str, Tensor]], Tensor] | None = None,
        backward: bool = False,
        temperature: float = 1.0,
    ) -> tuple[list[Tensor], float, Tensors]:
        """Return each datum's log-probabilities, the summed loss, and if asked, the adapter's gradient."""
        parameters = self.use(adapter)
        total = 0.0
        all_logprobs: dict[int, Tensor] = {}
        # Gradient checkpointing works only in training mode.
        self._model.train(backward and self._model.is_gradient_checkpointing)
        attention = nullcontext() if self.sampler.why_not_packed else layout_attention(self._model)
        with torch.set_grad_enabled(backward), attention, fused_layers(self._model):
            for indices in self._micro_batches(data):
                micro_batch = [data[index] for index in indices]
                logprobs = dict(zip(indices, self._logprobs(micro_batch, temperature), strict=True))
                if loss:
                    value = torch.stack([loss(values, data[index].inputs) for index, values in logprobs.items()]).sum()
                    total += value.item()
                    if backward:
                        value.backward()
                all_logprobs |= {index: values.detach().cpu() for index, values in logprobs.items()}
        gradients: Tensors = {}
        if backward:
            for name, parameter in parameters.items():
                gradients[name] = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        if not are_finite(gradients | {"loss": torch.tensor(total, device=self.device)}):
            raise InputError("The loss or its gradient is not finite, so nothing was added. Check loss_fn_inputs.")
        return [all_logprobs[index] for index in range(len(data))], total, gradients
