"""PPO's value head and its reference policy, for the advantages and the losses that the recipe gives."""

from collections.abc import Callable
from contextlib import nullcontext
from copy import deepcopy
from itertools import compress
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from trl.trainer import utils as trl_utils

from grpokit.config.keys import SharedConfig
from grpokit.data.examples import Example, learnt_tokens
from grpokit.data.passes import padded
from grpokit.models.forward import IGNORED, pad
from grpokit.models.frozen import load_frozen
from grpokit.models.plan import Plan
from grpokit.ranks import evened
from grpokit.rollout.groups import Group
from grpokit.runs.alarms import SAMPLER_GAP
from grpokit.signals import stop_together
from grpokit.training.examples import ExampleTrainer
from grpokit.training.sft import SFTTrainer
from grpokit.types import Model


class PpoTrainer(ExampleTrainer, SFTTrainer):
    """Takes a config and a plan, and then the arguments of TRL's `SFTTrainer`, whose loss it replaces.

    The value head stays outside the model, so that sharding, vLLM and the saved adapter never meet it.
    """

    def __init__(
        self,
        config: SharedConfig,
        plan: Plan,
        *,
        estimate: Callable[..., tuple[Tensor, Tensor, Tensor]],
        policy_loss: Callable[..., Tensor],
        value_loss: Callable[..., Tensor],
        **kwargs: Any,
    ) -> None:
        super().__init__(config, plan, **kwargs)
        self._estimate, self._policy_loss, self._value_loss = estimate, policy_loss, value_loss
        policy = self.model if config.full_finetuning else self.model.get_base_model()
        self._reference = None  # with an adapter, the reference is the same model
        if config.recipe_keys.kl_coef and config.full_finetuning:
            self._reference = load_frozen(config, "model_name", plan.torch_device, torch.float32)
        for model in filter(None, (policy, self._reference)):
            trl_utils.add_fused_lm_head(model, config.temperature, outputs=("log_probs", "entropy"))
        self._backbone, width = policy.base_model, policy.config.get_text_config().hidden_size
        self._head = torch.zeros(width + 1, device=self.args.device, requires_grad=True)  # its weights, then its bias
        self._head_gradient = torch.zeros_like(self._head)
        self._head_optimiser = torch.optim.Adam([self._head], config.recipe_keys.value_learning_rate)

    def before_trl(self, model: Model) -> None:
        """The reference is a copy of the starting adapter, unless that is new and so adds nothing."""
        trained = [value for name, value in model.named_parameters() if ".lora_B." in name and value.any()]
        if self.run_config.recipe_keys.kl_coef and trained:
            model.add_adapter("ref", model.peft_config["default"])
            for path, parameter in model.named_parameters():
                if ".default." in path:
                    model.get_parameter(path.replace(".default.", ".ref.")).data = parameter.data.clone()

    def _forward(self, model: Model, examples: list[Example], with_values: bool = True) -> dict[str, Tensor]:
        """`log_probs`, `entropy` and `state_values` of the sampled tokens, example after example."""

        def call(**inputs: Any) -> Any:
            hidden: list[Tensor] = []
            with self._backbone.register_forward_hook(lambda module, args, output: hidden.append(output[0])):
                output = model(**inputs)
            if with_values:
                values = (hidden[0].float() * self._head[:-1]).sum(-1) + self._head[-1]
                output["state_values"] = values[:, : output.log_probs.shape[1]]
            return output

        batch = padded(examples, self.sampler.codec, self.args.device)
        output, sampled = self.stand_in(model)(call=call, **batch), batch["labels"][:, 1:] != IGNORED
        return {name: values[sampled] for name, values in output.items() if values.ndim == 2}

    def _reference_logprobs(self, examples: list[Example]) -> Tensor:
        name = "ref" if "ref" in getattr(self.model, "peft_config", ()) else None
        with nullcontext() if self._reference else trl_utils.use_adapter(self.model, name):
            return self._forward(self._reference or self.model, examples, with_values=False)["log_probs"]

    @torch.no_grad()
    def _measure(self, examples: list[Example]) -> list[Tensor]:
        """The round's log-probabilities, values and log-ratios to the reference, each shaped (examples, tokens)."""
        found: list[tuple[int, Any]] = []
        self.model.eval()
        for rows in evened(self.own_passes(examples), examples[:1]):
            stop_together()
            with self.accelerator.autocast():
                now = self._forward(self.model, rows)
                start = self._reference_logprobs(rows) if self.run_config.recipe_keys.kl_coef else now["log_probs"]
            parts = torch.stack([now["log_probs"], now["state_values"], now["log_probs"] - start], 1)
            found += zip(
                (row["row"] for row in rows),
                map(Tensor.tolist, parts.split(list(map(learnt_tokens, rows)))),
                strict=True,
            )
        by_number = dict(gather_object(found))
        return list(pad([by_number[number] for number in range(len(examples))], 0, "cpu").unbind(-1))

    def from_groups(self, groups: list[Group]) -> list[Example]:
        if not (rollouts := [rollout for group in groups for rollout in group.scored]):
            return []
        examples = [rollout.example() | {"row": row} for row, rollout in enumerate(rollouts)]
        with self.timed("update"):
            logprobs, values, log_ratio = self._measure(examples)
        mask = pad([[1.0] * learnt_tokens(example) for example in examples], 0, "cpu")
        sampled = pad([list(compress(each.logprobs, each.loss_mask)) for each in rollouts], 0, "cpu")
        if sampled.isfinite().all():
            self.record({SAMPLER_GAP: ((logprobs - sampled).abs().sum() / mask.sum()).item()})
        scores, cut_off = torch.tensor([(each.reward, float(each.cut_off)) for each in rollouts]).T
        advantages, returns, kl = self._estimate(scores, cut_off, log_ratio, values, mask)
        if self.run_config.recipe_keys.kl_coef:
            self.record({"kl": ((kl * mask).sum() / mask.sum()).item()})
        targets = torch.stack([logprobs, values, advantages, returns], -1).tolist()
        return [
            example | {"targets": row[: learnt_tokens(example)]} for example, row in zip(examples, targets, strict=True)
        ]

    def pass_loss(self, model: Model, examples: list[Example], weight: float, step: list[Example]) -> Tensor:
        now = self._forward(model, examples)
        targets = [token for example in examples for token in example.get("targets", [[0.0] * 4])]
        old_logprobs, old_values, advantages, returns = torch.tensor(targets, device=self.args.device).T
        policy_loss = self._policy_loss(now["log_probs"], old_logprobs, advantages).mean()
        value_loss = self._value_loss(now["state_values"], old_values, returns).mean()
        # Taken apart from the model's gradient, which float16 training scales.
        self._head_gradient += torch.autograd.grad(value_loss * weight, self._head, retain_graph=True)[0]
        clipped = (
            ((now["log_probs"] - old_logprobs).expm1().abs() > self.run_config.recipe_keys.cliprange).float().mean()
        )
        metrics = {
            "loss/policy": policy_loss,
            "loss/value": value_loss,
            "entropy": now["entropy"].mean(),
            "clip_ratio": clipped,
        }
        self.record({name: value.item() for name, value in metrics.items()})
        return (policy_loss + value_loss) * weight

    def take_step(self, model: Model) -> Tensor:
        self._head_gradient.zero_()
        loss = super().take_step(model)
        self._head.grad = self.accelerator.reduce(self._head_gradient, "mean").nan_to_num(0, 0, 0)
        self._head_optimiser.step()
        return loss

    def loop_state(self) -> dict[str, Any]:
        optimiser = deepcopy(self._head_optimiser.state_dict())
        return super().loop_state() | {"value_head": self._head.detach().clone(), "value_optimiser": optimiser}

    def set_loop_state(self, state: dict[str, Any]) -> None:
        super().set_loop_state(state)
        self._head.data.copy_(state["value_head"])
        self._head_optimiser.load_state_dict(state["value_optimiser"])
