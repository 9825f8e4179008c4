"""Measure a GRPO run as it goes, ask auto_rules.py what to do, and do it."""

import math
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments, set_seed

from grpokit.config.recipe_keys import AutoKeys
from grpokit.console import note, warn
from grpokit.data.examples import Example, learnt_tokens
from grpokit.ranks import evened
from grpokit.rollout.groups import Group, rollouts_of
from grpokit.training.auto.guard import Guard
from grpokit.training.auto.warm_start import WarmStart
from grpokit.training.update import forward
from grpokit.types import State
from grpokit.user_code import import_script

if TYPE_CHECKING:
    from grpokit.training.grpo import GroupTrainer

MEASURED_ROLLOUTS = 8  # on each rank
ROUNDS_KEPT = 100  # for the rule that ends a run


def _turn_lengths(groups: list[Group]) -> list[int]:
    return [max(len(turn.token_ids) * turn.sampled for turn in each.turns) for each in rollouts_of(groups)]


class Pilot(TrainerCallback):
    """It runs on every rank, and decides alike on each. `_state` is replaced and never changed, as a feed's is."""

    def __init__(self, trainer: "GroupTrainer", keys: AutoKeys) -> None:
        assert trainer.groups
        self._trainer, self._keys, self._rules = trainer, keys, import_script("auto_rules")
        config, args, selector = trainer.run_config, trainer.args, trainer.groups.selector
        adapter = getattr(trainer.model, "peft_config", {}).get("default")
        shape = trainer.model.config.get_text_config().hidden_size, adapter and adapter.lora_alpha
        self._steers, steps = config.learning_rate == "auto", self._plan_steps()
        if self._steers:
            args.learning_rate = max(self._rules.first_rate(*shape, config.rows_per_step), config.min_learning_rate)
            args.adam_beta1 = self._rules.momentum(steps) if config.adam_beta1 is None else config.adam_beta1
            first = f"{args.learning_rate:.2g}, with adam_beta1 {args.adam_beta1:.2g}"
            note(f"learning_rate: auto begins at {first}, and follows what the updates do.")
        self._warm_start = WarmStart(trainer, self._rules, selector.rows, self._rules.first_rate(*shape))
        self._guard = Guard(trainer.groups, self._rules) if keys.collapse_returns else None
        self._watched: tuple[list[Example], Tensor] | None = None
        self._is_ending, self._share = False, 0.0  # the share of the peak rate that the schedule gives this step
        length = self._rules.FIRST_LENGTH if keys.auto_length else config.max_completion_length
        self._state: State = {
            "steered": 1.0,
            "measured": 0,
            "rounds": [],
            "length": length,
            "returns": [],
            "has_learnt": False,
        }
        self._set()

    def _plan_steps(self) -> int:
        """Have a small data set repeated, and return the steps of the run."""
        args = self._trainer.args
        if args.max_steps > 0:
            return args.max_steps
        steps = math.ceil(self._trainer.feed.batches_per_epoch / args.gradient_accumulation_steps)
        if self._keys.auto_steps and (epochs := self._rules.least_epochs(steps)) > args.num_train_epochs:
            args.num_train_epochs = epochs
            note(f"auto_steps: an epoch has only {steps} steps, so the run takes {epochs} epochs.")
        return math.ceil(steps * args.num_train_epochs)

    @property
    def _lowered(self) -> float:
        """The factor by which the returns from a collapse have lowered the rate."""
        return self._rules.RATE_AFTER_COLLAPSE ** len(self._state["returns"])

    def _set(self, **changes: Any) -> None:
        """Change the state, and have the trainer follow it."""
        trainer, state = self._trainer, self._state | changes
        state["length"] = min(state["length"], trainer.sampler.sampling.max_tokens)
        self._state, trainer.sampling = state, replace(trainer.sampler.sampling, max_tokens=state["length"])
        trainer.rate_factor = 0.0 if self._is_ending else self._lowered * (state["steered"] if self._steers else 1.0)
        trainer.choices = {key: state[key] for key in ("warm_start", "returns", "has_learnt") if key in state}
        if self._steers:
            rate = trainer.args.learning_rate * state["steered"] * self._lowered
            trainer.choices |= {"learning_rate": rate, "adam_beta1": trainer.args.adam_beta1}
        trainer.choices |= {"rollout_length": state["length"]} if self._keys.auto_length else {}
        trainer.choices |= {"num_train_epochs": trainer.args.num_train_epochs} if self._keys.auto_steps else {}

    def state(self) -> State:
        return self._state | {"guard": self._guard.state if self._guard else {}}

    def set_state(self, state: State) -> None:
        self._is_ending = False
        self._set(**{key: value for key, value in state.items() if key != "guard"})
        if self._guard:
            self._guard.state = state.get("guard", {})

    def allow_tokens(self, tokens: int) -> bool:
        """Raise the limit on a turn, and say whether it could be raised."""
        before = self._state["length"]
        self._set(length=tokens if self._keys.auto_length else before)
        return self._state["length"] > before

    def restore_reference(self) -> None:
        if self._trainer.args.beta and self._state.get("warm_start", {}).get("steps"):
            self._warm_start.restore_reference()

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if state.global_step == 0 and self._keys.warm_start:
            set_seed(args.seed + args.process_index)
            with self._trainer.outside_steps():
                found = self._warm_start.run(self.allow_tokens)
            self._set(warm_start=found, has_learnt=found.get("right_after", 0) >= 0.5)
            if self._keys.auto_length and self._warm_start.groups:
                self._set(length=self._rules.next_length(0, _turn_lengths(self._warm_start.groups)))
        if self._keys.auto_length:
            most = self._trainer.sampler.sampling.max_tokens
            note(f"auto_length: a rollout may have {self._state['length']} tokens now, and up to {most} if it needs.")

    def before_step(self) -> None:
        """Go back if the run has collapsed. With no room left to judge a new try, the good state is the result."""
        trainer, step = self._trainer, self._trainer.state.global_step
        if self._guard and (found := self._guard.judge(is_last=step + 1 == trainer.state.max_steps)):
            returns = [*self._state["returns"], {"step": step, "cause": found[0], "back_to": found[1]}]
            groups_left = (trainer.state.max_steps - step - 1) * trainer.run_config.rows_per_step
            self._is_ending = len(returns) > (self._keys.collapse_returns or 0) or groups_left < self._rules.WINDOW
            self._set(returns=returns, rounds=[])
            peak = trainer.args.learning_rate * trainer.rate_factor
            then = "ends there" if self._is_ending else f"goes on with a peak rate of {peak:.2g}"
            warn(f"{found[0]} by step {step}. The run goes back to the weights of step {found[1]}, and {then}.")
        trainer.refresh_rates()

    def see(self, groups: list[Group]) -> None:
        """Take a round's groups, before they are learnt from."""
        state, signals = self._state, sum(group.has_signal for group in groups)
        right = fmean(rollout.correct for rollout in rollouts_of(groups))
        rounds = [*state["rounds"], {"groups": len(groups), "signals": signals, "accuracy": right}][-ROUNDS_KEPT:]
        self._set(rounds=rounds, has_learnt=state["has_learnt"] or signals > 0)
        if self._keys.auto_length:
            self._trainer.record({"completions/limit": state["length"]})
            self._set(length=self._rules.next_length(state["length"], _turn_lengths(groups)))
        if self._guard:
            self._guard.see(groups)

    @torch.no_grad()
    def _logprobs(self, examples: list[Example]) -> Tensor:
        trainer = self._trainer
        trainer.model.eval()  # dropout would pass for a move
        with trainer.timed("update"):
            passes = evened(parts := trainer.split(examples), [trainer.filler])
            found = [forward(trainer, trainer.model, part).log_probs for part in passes][: len(parts)]
        trainer.model.train()
        return torch.cat(found).float() if examples else torch.zeros(0)

    def watch(self, examples: list[Example]) -> None:
        """Note the log-probabilities of some examples before the update, if this step's move is to be measured."""
        trainer, self._watched = self._trainer, None
        peak = trainer.args.learning_rate * trainer.rate_factor
        self._share = trainer.optimizer.param_groups[0]["lr"] / peak if peak else 0
        if (
            self._steers
            and self._share >= 0.25
            and self._rules.should_measure(trainer.state.global_step, self._state["measured"])
        ):
            chosen = [each for each in examples if each["numbers"]["advantage"] and learnt_tokens(each)]
            if any(gather_object([bool(chosen := chosen[:MEASURED_ROLLOUTS])])):
                self._watched = chosen, self._logprobs(chosen)

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self._watched:
            examples, before = self._watched
            shift = (self._logprobs(examples) - before).clamp(-2, 2)
            sums = gather_object([((shift.square() / 2).sum().item(), -before.sum().item())])
            kl, entropy = map(sum, zip(*sums, strict=True))
            move = kl / max(entropy, 1e-6) / (self._share * self._lowered) ** 2
            self._trainer.record({"update_move": move})
            steered = self._rules.steered(self._state["steered"], move, self._trainer.run_config.rows_per_step)
            self._set(steered=steered, measured=self._state["measured"] + 1)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        is_finished = (
            self._keys.auto_steps and self._state["has_learnt"] and self._rules.is_finished(self._state["rounds"])
        )
        if is_finished and not control.should_training_stop:
            note(f"auto_steps: the latest groups had next to no signal, so the run ends at step {state.global_step}.")
        if is_finished or self._is_ending:
            control.should_training_stop = control.should_save = True
