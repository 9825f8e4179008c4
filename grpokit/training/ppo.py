"""PPO's value head and its reference policy, for the advantages and the losses that the recipe gives."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers.utils import ModelOutput
from trl.trainer import utils as trl_utils

from grpokit.config.shared_config import SharedConfig
from grpokit.forward.logprobs import pad
from grpokit.models.frozen import load_frozen
from grpokit.models.plan import Plan
from grpokit.rollout.groups import Group
from grpokit.runs.alarms import SAMPLER_GAP
from grpokit.tokens.examples import OLD, REFERENCE, SAMPLER, Example, example_of, learnt_tokens, with_columns
from grpokit.training.loss_inputs import Batch
from grpokit.training.recipe_trainer import RecipeTrainer
from grpokit.training.sft import SFTTrainer
from grpokit.training.update import Minibatch, local_share
from grpokit.types import Model, State


class PpoTrainer(RecipeTrainer, SFTTrainer):
    """The trainer of PPO.

    It takes a config and a plan, and then the arguments of TRL's `SFTTrainer`, whose loss it replaces.

    The value head stays outside the model, so that sharding, vLLM and the saved adapter never meet it.
    """

    filler = with_columns(example_of([0], [0]), {name: [0.0] for name in (OLD, "old_values", "advantages", "returns")})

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
        keys: Any = config  # PPO's own keys are declared in conf_train.py
        self._cliprange = keys.cliprange
        self._estimate, self._policy_loss, self._value_loss = estimate, policy_loss, value_loss
        policy = self.model if config.full_finetuning else self.model.get_base_model()
        self.ref_model = None  # with an adapter, the reference is the same model
        if config.kl_coef and config.full_finetuning:
            self.ref_model = load_frozen(config, config.model_name, "model_name", plan.torch_device, torch.float32)
        for model in filter(None, (policy, self.ref_model)):
            trl_utils.add_fused_lm_head(model, config.temperature, outputs=("log_probs", "entropy"))
        self._backbone = policy.base_model
        width = policy.config.get_text_config().hidden_size
        self._head = torch.zeros(width + 1, device=self.args.device, requires_grad=True)  # its weights, then its bias
        self._head_gradient = torch.zeros_like(self._head)
        self._head_optimiser = torch.optim.Adam([self._head], keys.value_learning_rate)

    def before_trl(self, model: Model) -> None:
        """Copy the starting adapter to serve as the reference, unless that adapter is new and adds nothing."""
        trained = [value for name, value in model.named_parameters() if ".lora_B." in name and value.any()]
        if self.run_config.kl_coef and trained:
            model.add_adapter("ref", model.peft_config["default"])
            for path, parameter in model.named_parameters():
                if ".default." in path:
                    model.get_parameter(path.replace(".default.", ".ref.")).data = parameter.data.clone()

    def _with_values(self, model: Model, examples: list[Example]) -> ModelOutput:
        """Run the policy, and add the value head's `state_values` to its output."""

        def call(**inputs: object) -> ModelOutput:
            hidden: list[Tensor] = []
            with self._backbone.register_forward_hook(lambda module, args, output: hidden.append(output[0])):
                output = model(**inputs)
            values = (hidden[0].float() * self._head[:-1]).sum(-1) + self._head[-1]
            output["state_values"] = values[:, : output.log_probs.shape[1]]
            return output

        return self.runner.forward(model, examples, call=call)

    def _old_columns(self, examples: list[Example]) -> dict[str, Tensor]:
        """Return the log-probabilities and values from before the update, and the reference's log-probabilities."""
        output = self._with_values(self.model, examples)
        columns = {OLD: output["log_probs"], "old_values": output["state_values"], REFERENCE: output["log_probs"]}
        if self.run_config.kl_coef:
            with self.reference() as reference:
                columns[REFERENCE] = self.runner.forward(reference, examples).log_probs
        return columns

    def from_groups(self, groups: list[Group]) -> list[Example]:
        sequences = [
            (rollout, example)
            for group in groups
            for rollout in group.scored
            for example in rollout.examples()
            if learnt_tokens(example)
        ]
        if not sequences:
            return []
        self.model.eval()
        numbered = [example | {"row": row} for row, (_, example) in enumerate(sequences)]
        local_examples = self.runner.compute_columns(local_share(numbered, self.args), self._old_columns)
        examples = sorted(gather_object(local_examples), key=lambda example: example["row"])
        logprobs, values, reference, sampled = (
            pad([example["columns"][name] for example in examples], 0, "cpu")
            for name in (OLD, "old_values", REFERENCE, SAMPLER)
        )
        mask = pad([[1.0] * learnt_tokens(example) for example in examples], 0, "cpu")
        if sampled.isfinite().all():
            self.step_log.record({SAMPLER_GAP: ((logprobs - sampled).abs().sum() / mask.sum()).item()})
        scores, cut_off = torch.tensor([(rollout.reward, float(rollout.cut_off)) for rollout, _ in sequences]).T
        advantages, returns, kl = self._estimate(scores, cut_off, logprobs - reference, values, mask)
        if self.run_config.kl_coef:
            self.step_log.record({"kl": ((kl * mask).sum() / mask.sum()).item()})
        return [
            with_columns(example, {"advantages": advantage[is_learnt].tolist(), "returns": target[is_learnt].tolist()})
            for example, advantage, target, is_learnt in zip(examples, advantages, returns, mask.bool(), strict=True)
        ]

    def micro_batch_loss(self, model: Model, examples: list[Example], weight: float, minibatch: Minibatch) -> Tensor:
        output = self._with_values(model, examples)
        columns = Batch(examples, self.args.device).columns
        old_logprobs = columns[OLD]
        policy_loss = self._policy_loss(output["log_probs"], old_logprobs, columns["advantages"]).mean()
        value_loss = self._value_loss(output["state_values"], columns["old_values"], columns["returns"]).mean()
        # The head's gradient is taken separately, because float16 training scales the model's.
        self._head_gradient += torch.autograd.grad(value_loss * weight, self._head, retain_graph=True)[0]
        clipped = ((output["log_probs"] - old_logprobs).expm1().abs() > self._cliprange).float().mean()
        metrics = {
            "loss/policy": policy_loss,
            "loss/value": value_loss,
            "entropy": output["entropy"].mean(),
            "clip_ratio": clipped,
        }
        self.step_log.record({name: value.item() for name, value in metrics.items()})
        return (policy_loss + value_loss) * weight

    def take_step(self, model: Model) -> Tensor:
        self._head_gradient.zero_()
        loss = super().take_step(model)
        self._head.grad = self.accelerator.reduce(self._head_gradient, "mean").nan_to_num(0, 0, 0)
        self._head_optimiser.step()
        return loss

    def loop_state(self) -> State:
        optimiser = deepcopy(self._head_optimiser.state_dict())
        return super().loop_state() | {"value_head": self._head.detach().clone(), "value_optimiser": optimiser}

    def set_loop_state(self, state: State) -> None:
        super().set_loop_state(state)
        self._head.data.copy_(state["value_head"])
        self._head_optimiser.load_state_dict(state["value_optimiser"])
