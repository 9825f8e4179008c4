"""Before the first step, see whether the model is ever right, and if not, teach it from the training rows."""

import random
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from grpokit.answers.format import AnswerFormat, with_think_tags
from grpokit.console import is_main_rank, note
from grpokit.data.examples import Example, example_of, learnt_tokens, reply_example
from grpokit.data.problems import Problem
from grpokit.errors import InputError, RunError
from grpokit.files import explained_writing
from grpokit.models.libraries import captured_output
from grpokit.models.source import sequence_limit
from grpokit.models.weights import gather_trained, load_weights, write_weights
from grpokit.rollout.episodes import collect
from grpokit.rollout.groups import Group
from grpokit.scoring.scorer import graded
from grpokit.storage.folder import WARM_START
from grpokit.training.auto.gold import Gold, find_gold, reply_ids, scored_replies, weight_of
from grpokit.training.update import Lesson, forward, update
from grpokit.types import Model, State

if TYPE_CHECKING:
    from grpokit.training.grpo import GroupTrainer

MAX_ROWS, SENTENCE = 5000, 8  # rows that are looked at, and words that count as reasoning
Reply = tuple[Problem, str]


def _working(text: str, layout: AnswerFormat) -> str:
    """Return what a reply says before its answer, without our tags."""
    before = layout.after_thinking(text).partition(f"<{layout.answer_tag}>")[0]
    return re.sub("|".join(map(re.escape, layout.tags)), "", before).strip()


def in_format(text: str, answer: str, layout: AnswerFormat) -> str:
    """Rewrite a right reply in the format, with all of its reasoning."""
    thought, closed, _ = with_think_tags(text).rpartition("</think>")
    if closed and layout.reasoning_tag == "think":
        return layout.write(thought.replace("<think>", "").strip(), answer)
    return (f"{thought}{closed}\n\n" if closed else "") + layout.write(_working(text, layout), answer)


class WarmStart:
    """Every rank calls each method, and learns from its share of the examples."""

    def __init__(self, trainer: "GroupTrainer", rules: ModuleType, rows: list[Problem], rate: float) -> None:
        self._trainer, self._rules, self._rate, self._config = trainer, rules, rate, trainer.run_config
        self._rows = random.Random(trainer.args.seed).sample(rows, min(len(rows), MAX_ROWS))
        self._folder = Path(trainer.args.output_dir, WARM_START)
        self.groups: list[Group] = []  # the latest that were sampled to see what the model can do

    def run(self, allow_tokens: Callable[[int], bool]) -> State:
        """Take the supervised steps if they are called for, and return what happened.

        `allow_tokens` raises the limit on a rollout, and says whether it could.
        """
        is_forced, first = self._config.option("warm_start") is True, self._rows[: self._rules.FIRST_GROUPS]
        if self._config.sharding != "ddp" or self._config.recipe_keys.has_episodes:
            return self._none("it does not work with tools, an environment or sharding")
        if any(self._trainer.sampler.codec.is_begun(row["prompt"]) for row in self._rows):
            return self._none("the prompts begin the reply, and a gold answer may not follow on from that")
        if not (gold := find_gold(self._trainer, first)):
            return self._none("no column of the training rows holds a reply that the rewards pay for")
        note("Sampling some first rollouts, to see whether the model needs a warm start...")
        right = self._try(gold, first := list(filter(gold.text, first)), allow_tokens)
        share = fmean(map(fmean, right))
        if not (is_forced or self._rules.needs_warm_start(right)):
            return self._none(f"{share:.0%} of the first rollouts are right")
        source, replies = self._replies(gold)
        if not replies:
            return self._none("the model reasons, and bare answers would teach it not to. Give the rows a solution")
        note(f"warm_start: {share:.0%} of the first rollouts are right, so the model first learns from {source}.")
        steps = self._learn(replies)
        self._keep()
        after = fmean(map(fmean, self._try(gold, first, allow_tokens)))
        note(f"After {steps} supervised steps, {after:.0%} of the rollouts for the same training rows are right.")
        return {"steps": steps, "source": source, "rows": len(replies), "right_before": share, "right_after": after}

    def _none(self, reason: str) -> State:
        if self._config.option("warm_start") is True:
            raise InputError(f"warm_start: there can be none, because {reason}. Or remove the key.")
        note(f"warm_start: auto takes none, because {reason}.")
        return {"steps": 0, "reason": reason}

    def _try(self, gold: Gold, rows: list[Problem], allow_tokens: Callable[[int], bool]) -> list[list[bool]]:
        """Sample for the rows, and say which rollouts earn as much for their answer as the gold reply does."""
        trainer, weight = self._trainer, weight_of(self._trainer.scorer)
        while True:
            with captured_output(self._config.verbose):
                groups = collect(trainer.sampler, rows, self._rules.FIRST_GROUP_SIZE, trainer.sampling)
            is_cut = fmean(rollout.cut_off for group in groups for rollout in group.rollouts) > 0.5
            if not (is_cut and allow_tokens(4 * trainer.sampling.max_tokens)):
                break
        self.groups = graded(trainer.scorer.score(groups, trainer.state), self._config)
        bars = scored_replies(trainer, rows, [[gold.reply(row)] for row in rows])
        return [
            [gold.merit(rollout, weight) >= gold.merit(bar.rollouts[0], weight) - 1e-9 for rollout in group.rollouts]
            for group, bar in zip(self.groups, bars, strict=True)
        ]

    def _replies(self, gold: Gold) -> tuple[str, list[Reply]]:
        """Return where the replies to learn come from, and the replies. A model that reasons goes on reasoning."""
        layout, rows = self._config.answer_format, list(filter(gold.text, self._rows))
        tried = [(group.problem, rollout) for group in self.groups for rollout in group.rollouts]
        block = re.compile(rf"(?s)<({layout.reasoning_tag}|think)>(.*?)(?:</\1>|<{layout.answer_tag}>|\Z)")
        blocks = [(block.search(with_think_tags(each.text)) or [""] * 3) for _, each in tried]
        thinks = fmean(found[1] == "think" and len(found[2].split()) >= SENTENCE for found in blocks) >= 0.5
        own = [(row, each.text) for row, each in tried if each.lenient_correct and not each.cut_off]
        own = [(row, text) for row, text in own if len(text.split()) >= SENTENCE]
        guessed = max(Counter(map(gold.text, rows)).values()) / len(rows)
        in_a_block, right_at_length = (
            fmean(len(f[2].split()) >= SENTENCE for f in blocks),
            len(own) / len(tried) - guessed,
        )
        solved = list(filter(gold.reasoning, rows))
        if not self._rules.reasons(in_a_block, right_at_length):
            return f"the training rows' {'solutions' if solved else gold.column}", [(r, gold.reply(r)) for r in rows]
        if gold.layout and self._rules.reasons(0, right_at_length):
            rewritten = [(row, in_format(text, gold.text(row), layout)) for row, text in own]
            return "its own right replies, put in the format", rewritten
        return "the training rows' solutions", [] if thinks else [(row, gold.reply(row)) for row in solved]

    def _learn(self, replies: list[Reply]) -> int:
        trainer, batch, losses = self._trainer, self._rules.WARM_BATCH, list[float]()
        trained = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
        optimiser = torch.optim.AdamW(trained, betas=(0.9, 0.99), weight_decay=0.0)  # GRPO's own starts fresh
        scaler = trainer.accelerator.scaler or torch.amp.GradScaler(enabled=False)
        rng, waiting = random.Random(trainer.args.seed), list[Reply]()
        limit = sequence_limit(self._config, trainer.model.config)
        is_short = self._config.max_steps > 0 and not self._config.option("auto_steps")
        for rate in self._rules.warm_rates(len(replies), self._rate, self._config.max_steps if is_short else None):
            waiting += rng.sample(replies, len(replies)) if len(waiting) < batch else []
            examples = [self._example(*reply) for reply in waiting[:batch]]
            examples, waiting = [each for each in examples if len(each["input_ids"]) <= limit], waiting[batch:]
            total = max(1, sum(map(learnt_tokens, examples))) / trainer.args.world_size
            loss = update(trainer, trainer.model_wrapped, [Lesson(trainer.own_part(examples), examples, total)], self)
            scaler.unscale_(optimiser)
            if not (torch.nn.utils.clip_grad_norm_(trained, 1.0).isfinite() or scaler.is_enabled()):
                raise RunError("A gradient of the warm start is not finite. Use a wider dtype, or warm_start: false.")
            optimiser.param_groups[0]["lr"] = rate
            scaler.step(optimiser)
            scaler.update()
            optimiser.zero_grad()
            losses.append(trainer.accelerator.reduce(loss, "mean").item())
            if len(losses) % 10 == 0:
                note(f"Supervised step {len(losses)}: loss {fmean(losses[-10:]):.3f}")
            if self._rules.is_warm(losses):
                break
        return len(losses)

    def _example(self, problem: Problem, text: str) -> Example:
        codec, prompt = self._trainer.sampler.codec, problem["prompt"]
        if isinstance(prompt, str):  # the model continues it, with no template
            return example_of(codec.encode([prompt])[0], reply_ids(self._trainer, text))
        return reply_example(codec, prompt, {"role": "assistant", "content": text})

    def size(self, example: Example) -> int:
        return learnt_tokens(example)

    def parts(self, lesson: Lesson) -> list[list[Example]]:
        return self._trainer.split(lesson.own)

    def pass_loss(self, model: Model, examples: list[Example], weight: float, lesson: Lesson) -> Tensor:
        return -forward(self._trainer, model, examples).log_probs.mean() * weight

    def _keep(self) -> None:
        """Save the weights, and have KL measured against them, or the penalty would undo the warm start."""
        weights = gather_trained(model := self._trainer.model)
        if is_main_rank():
            with explained_writing(self._folder):
                write_weights(model, weights, self._folder)
        self._trainer.make_reference()

    def restore_reference(self) -> None:
        """For a run that continues, make the saved weights the reference again."""
        if not self._folder.is_dir():
            raise InputError(f"{self._folder} is missing, and beta needs it. Restore it, or pass --overwrite.")
        load_weights(self._trainer.model, self._folder)
        self._trainer.make_reference()
