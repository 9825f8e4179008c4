"""The recipe's three methods are what runs. Each gradient is held against one from the plain model's logits."""

import re
from dataclasses import replace

import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from trl import GRPOTrainer

import grpokit
from conf_train import load_config
from grpokit.rollout.episodes import collect
from grpokit.rollout.groups import Prompt, Sequence, Turn
from tests.tiny import ROOT, make_model, make_tokenizer, save_model
from tests.training.fixed_runs import assert_close, no_gap, run_ours
from tests.training.stock_gradients import DATASET, fixed_completions, lora_model, reward, second_reward
from train_grpo import ModelTrainer

ONE_STEP = {"max_steps": 1, "shuffle_dataset": False}
PROMPTS = [
    make_tokenizer().apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
    for row in DATASET.select(range(4))
    for _ in range(4)
]
COMPLETIONS = fixed_completions(PROMPTS)
FIRST, SECOND = (
    torch.tensor([torch.nan if value is None else value for value in f(COMPLETIONS, [n // 4 for n in range(16)])]).view(
        4, 4
    )
    for f in (reward, second_reward)
)


def standardised(values):
    given = [row[row.isfinite()] for row in values]
    return torch.stack(
        [
            (row - each.mean()) / (each.std(correction=len(each) > 1) + 1e-4)
            for row, each in zip(values, given, strict=True)
        ]
    )


def plain_gradient(advantages, extra=lambda logprobs, entropy: 0, is_learnt=lambda place: True):
    """Of DAPO's loss at its first update, with an extra term for each token."""
    model, terms = lora_model("llama"), []
    for prompt, ids, advantage in zip(PROMPTS, COMPLETIONS, advantages.flatten(), strict=True):
        policy = torch.distributions.Categorical(
            logits=model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
        )
        logprobs = policy.log_prob(torch.tensor(ids))
        terms.append((extra(logprobs, policy.entropy()) - advantage * logprobs)[list(map(is_learnt, range(len(ids))))])
    gradients = torch.autograd.grad(torch.cat(terms).mean(), [p for p in model.parameters() if p.requires_grad])
    return torch.cat([gradient.flatten() for gradient in gradients])


def gradient_of(recipe_class, folder, options=None, **keys):
    return run_ours(folder, ONE_STEP | (options or {}), no_gap, recipe_class, **keys)[0].gradients[0]


def edited(heading):
    """The recipe, with the edit that stands under this heading in the manual."""
    diff = re.search(rf"### {heading}\n.*?```diff\n(.*?)```", (ROOT / "docs/algorithm.md").read_text(), re.DOTALL)[1]
    source = (ROOT / "train_grpo.py").read_text()
    assert len(diff.splitlines()) <= 15
    for hunk in diff.split("@@\n"):
        before, after = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != other) for other in "+-")
        assert (source.count(before), re.search(r"\b_\w", after)) == (1, None)
        source = source.replace(before, after)
    exec(source, names := {"__name__": "edited"})
    return names["ModelTrainer"]


def change_rollouts(monkeypatch, change):
    def changed(*arguments):
        return [replace(group, rollouts=list(map(change, group.rollouts))) for group in collect(*arguments)]

    monkeypatch.setattr("grpokit.training.collector.collect", changed)


def test_a_teachers_term_is_a_short_edit_of_the_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    teacher = AutoModelForCausalLM.from_pretrained(save_model("teacher", "qwen3"))
    taught = iter(
        teacher(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)[range(len(ids)), ids]
        for prompt, ids in zip(PROMPTS, COMPLETIONS, strict=True)
    )
    expected = plain_gradient(standardised(FIRST), lambda own, _: 0.1 * (own - next(taught)).detach() * own)
    assert_close(gradient_of(edited("Learn from a teacher too"), tmp_path, model_name=save_model("own")), expected)


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "bnpo"])
def test_a_rollouts_sequences_share_its_advantage_and_its_length(tmp_path, monkeypatch, loss_type):
    def in_two(rollout):
        (turn,) = rollout.turns
        first = Sequence(Prompt(rollout.prompt_ids), [Turn(turn.token_ids[:1], turn.logprobs[:1])])
        rest = Sequence(Prompt(rollout.prompt_ids + turn.token_ids[:1]), [Turn(turn.token_ids[1:], turn.logprobs[1:])])
        return replace(rollout, sequences=[first, rest] if rest.token_ids else [first])

    expected = gradient_of(ModelTrainer, tmp_path, {"loss_type": loss_type})
    change_rollouts(monkeypatch, in_two)
    assert_close(gradient_of(ModelTrainer, tmp_path, {"loss_type": loss_type}), expected)


def test_dividing_by_the_groups_mean(tmp_path):
    mean = FIRST.mean(1, keepdim=True)
    expected = plain_gradient((FIRST - mean) / (mean + 1e-4))
    assert_close(gradient_of(edited("Divide by the group's mean"), tmp_path), expected)


def test_normalising_each_reward_apart(tmp_path):
    keys = {"rewards": [reward, second_reward], "reward_funcs": ["a", "b"], "reward_weights": [1, 3]}
    expected = plain_gradient(standardised(FIRST) + 3 * standardised(SECOND).nan_to_num())
    assert_close(gradient_of(edited("Normalise each reward apart"), tmp_path, **keys), expected)


@pytest.mark.parametrize("budget", [40, 4096])
def test_an_added_term_reaches_the_groups_with_no_signal_too(tmp_path, budget):
    expected = plain_gradient(standardised(FIRST), lambda logprobs, entropy: -0.01 * entropy)
    assert not FIRST[1].std()
    assert_close(gradient_of(edited("Add a term to the loss"), tmp_path, max_tokens_per_pass=budget), expected)


def test_a_term_that_acts_only_past_a_threshold_is_not_lost_to_skipping(tmp_path):
    class Recipe(ModelTrainer):
        def loss(self, logprobs, rows):
            return ((-logprobs - 8.5).relu() * rows.mask).sum(1) / rows.mean_length

        def advantages(self, rewards, totals):
            return 0 * totals

    expected = plain_gradient(torch.zeros(16), lambda logprobs, entropy: (-logprobs - 8.5).relu())
    assert_close(gradient_of(Recipe, tmp_path), expected)


def test_a_dropped_group_is_not_learnt_from_even_by_an_added_term(tmp_path):
    class Recipe(ModelTrainer):
        def keep(self, group):
            return group.problem["n"] != 2

        def loss(self, logprobs, rows):
            return super().loss(logprobs, rows) - logprobs.sum(1) / rows.mean_length

    expected = plain_gradient((standardised(FIRST) + 1) * torch.tensor([[1], [1], [0], [1]]))
    assert_close(gradient_of(Recipe, tmp_path), expected)


def test_trls_loss_is_not_called_for_a_setting_that_the_recipe_covers(tmp_path, monkeypatch):
    monkeypatch.delattr(GRPOTrainer, "_compute_loss")
    assert_close(gradient_of(ModelTrainer, tmp_path, {"beta": 0.1}), plain_gradient(standardised(FIRST)))


@pytest.mark.parametrize("options", [{}, {"entropy_coef": 1e-9, "pad_to_multiple_of": 16}], ids=["packed", "padded"])
def test_inserted_tokens_are_seen_and_count_in_no_loss_or_length(tmp_path, monkeypatch, options):
    def with_a_hole(rollout):
        ids, logprobs = rollout.token_ids, rollout.turns[0].logprobs
        turns = [Turn(ids[:2], logprobs[:2]), Turn(ids[2:5], sampled=False), Turn(ids[5:], logprobs[5:])]
        return replace(rollout, sequences=[replace(rollout.sequences[0], turns=turns)])

    change_rollouts(monkeypatch, with_a_hole)
    as_without_holes = [lambda completions: FIRST.flatten()]  # a reward would see only the sampled tokens
    recorder, trainer = run_ours(tmp_path, ONE_STEP | options, no_gap, rewards=as_without_holes)
    assert_close(recorder.gradients[0], plain_gradient(standardised(FIRST), is_learnt=lambda n: not 2 <= n < 5))
    sampled = sum(len(ids) - len(ids[2:5]) for ids in COMPLETIONS)
    assert trainer.state.log_history[0]["completions/mean_length"] == sampled / 16


@pytest.mark.parametrize(
    ("method", "function", "message"),
    [
        ("advantages", lambda self, rewards, totals: totals.flatten(), r"shaped \(4, 4\)"),
        ("advantages", lambda self, rewards, totals: totals / 0, "must be finite"),
        ("loss", lambda self, logprobs, rows: logprobs, "Return one value for each"),
    ],
)
def test_a_method_that_breaks_its_contract_is_named(tmp_path, method, function, message):
    with pytest.raises(grpokit.InputError, match=f"recipe's {method}.*{message}"):
        gradient_of(type("Recipe", (ModelTrainer,), {method: function}), tmp_path)


@pytest.mark.parametrize("name", ["rollout_func", "tools", "environment_factory", "eval_dataset"])
def test_an_argument_that_would_be_ignored_is_refused(keys, name):
    recipe = ModelTrainer(load_config(**keys()))
    given = {"model": make_model(), "processing_class": make_tokenizer(), "args": recipe.args, "train_dataset": DATASET}
    given |= {"keep": recipe.keep, "advantages": recipe.advantages, "loss": recipe.loss}
    with pytest.raises(grpokit.InputError, match=f"GroupTrainer does not take {name}"):
        grpokit.GroupTrainer(recipe.config, recipe.plan, **given, reward_funcs=[reward], **{name: [print]})


def test_what_a_reward_logs_reaches_the_metrics_and_trls_table(tmp_path):
    def logging(completion_ids, n, log_metric, log_extra):
        log_metric("mine", 3)
        log_extra("first", [ids[0] for ids in completion_ids])
        return reward(completion_ids, n)

    _, trainer = run_ours(tmp_path, ONE_STEP | {"log_completions": True}, rewards=[logging])
    table = pd.read_parquet(tmp_path / "completions/completions_00001.parquet")
    assert (trainer.state.log_history[0]["mine"], list(table["first"])) == (3, [ids[0] for ids in COMPLETIONS])
    assert list(table["advantage"]) == pytest.approx(standardised(FIRST).flatten().tolist(), abs=1e-5)


def test_a_classifier_among_the_rewards_scores_the_conversation(keys):
    recipe, tokenizer = ModelTrainer(load_config(**keys(max_steps=1))), make_tokenizer()
    scorer = AutoModelForSequenceClassification.from_config(make_model(num_labels=1).config).eval()
    given = {"model": lora_model("llama"), "processing_class": tokenizer, "args": recipe.args, "train_dataset": DATASET}
    given |= {"keep": recipe.keep, "advantages": recipe.advantages, "loss": recipe.loss}
    trainer = grpokit.GroupTrainer(
        recipe.config, recipe.plan, **given, reward_funcs=[scorer], reward_processing_classes=[tokenizer]
    )
    trainer.train()
    sample = next(row for row in trainer.step_log.samples if row["completion"] == row["completion"].strip())
    turns = [*sample["prompt"], {"role": "assistant", "content": sample["completion"]}]
    expected = scorer(**tokenizer.apply_chat_template(turns, return_tensors="pt")).logits.item()
    assert sample["reward"] == pytest.approx(expected, abs=1e-5)
