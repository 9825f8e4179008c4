"""Each loss, against a value worked out here from the plain model's logits, or by hand."""

import math

import pytest
import torch
from peft import PeftModel
from torch.nn.functional import cross_entropy, logsigmoid
from transformers import AutoModelForCausalLM

import train_ppo
from grpokit.engines.interface import Completion
from grpokit.rollout.sampler import Sampler
from tests.recipes.keys import pairs, recipe_of, run, write_rows
from tests.tiny import make_model, make_tokenizer, read_lines, save_model, saved_weights

TOKENIZER = make_tokenizer()
ONE_STEP = {"max_steps": 1, "optim": "sgd", "max_grad_norm": 0, "learning_rate": 1, "system_prompt": None}
CHATS = [("Add 1.", "It is two", "And 2?", "It is four"), ("Add 1.", "It is ten"), ("Add 3.", "two = two")]


def tokens(text):
    return TOKENIZER(text, add_special_tokens=False)["input_ids"]


def conversation(*texts):
    """Its tokens in the tiny template, and which of them belong to replies."""
    ids, learnt = [1], [False]
    for question, reply in zip(texts[::2], texts[1::2], strict=True):
        asked, given = tokens(f"user: {question}</s>assistant:"), tokens(f" {reply}</s>")
        ids, learnt = ids + asked + given, learnt + [False] * len(asked) + [True] * len(given)
    return torch.tensor(ids), torch.tensor(learnt)


def losses(model, ids):
    return cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")


def first_loss(folder):
    return read_lines(folder / "metrics.jsonl")[0]["loss"]


@pytest.fixture
def chats(tmp_path):
    rows = [
        {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(chat)]}
        for chat in CHATS
    ]
    return write_rows(tmp_path / "chats.jsonl", rows)


@pytest.mark.parametrize(
    "options", [{"max_tokens_per_pass": 40}, {"packing": False}, {"assistant_only_loss": False}], ids=str
)
def test_sft_has_the_loss_and_the_gradient_of_a_weighted_cross_entropy(keys, chats, options):
    folder = run(
        keys("sft", **ONE_STEP, **options, train_data_path=chats, token_weights={"=": 3}, full_finetuning=True)
    )
    model, terms = make_model(), []
    for ids, learnt in (conversation(*chat) for chat in CHATS):
        weights = torch.tensor([3.0 if "=" in TOKENIZER.decode([token]) else 1.0 for token in ids[1:]])
        terms.append((losses(model, ids) * weights)[learnt[1:] | ("assistant_only_loss" in options)])
    (expected := torch.cat(terms).mean()).backward()
    assert first_loss(folder) == pytest.approx(expected.item(), rel=1e-5)
    stepped = {name: value.detach() - value.grad for name, value in model.named_parameters()}
    torch.testing.assert_close(saved_weights(folder), stepped, atol=1e-5, rtol=1e-4)


def test_pretraining_learns_each_token_once_and_no_document_sees_another(keys, tmp_path):
    texts = ["How many apples are in the box?", "Ava has 7 coins."]
    documents = [torch.tensor([2, *tokens(text), 2]) for text in texts]
    data = write_rows(tmp_path / "t.jsonl", [{"question": text} for text in texts])
    batch = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "max_completion_length": 2}
    length = sum(map(len, documents)) - 1  # so that a step holds both, once
    folder = run(
        keys("pretrain", **ONE_STEP, **batch, train_data_path=data, eval_data_path=data, max_seq_length=length)
        | {"ignore_checks": "overlap"}
    )
    expected = torch.cat([losses(make_model(), ids) for ids in documents]).mean().item()
    assert first_loss(folder) == pytest.approx(expected, rel=1e-5)
    assert f'"perplexity": {math.exp(expected):.0f}'[:-1] in (folder / "eval_before.json").read_text()


@pytest.mark.parametrize("options", [{"label_smoothing": 0.2, "nll_weight": 0.7}, {"loss_type": "ipo"}], ids=str)
def test_dpo_at_its_second_step(keys, tiny_model, tmp_path, options):
    """At the first, the policy is the reference, and the margins are 0."""
    plain = {"label_smoothing": 0, "nll_weight": 0, "beta": 0.5, "system_prompt": None, "max_tokens_per_pass": 50}
    data = write_rows(tmp_path / "few.jsonl", rows := pairs(4))
    folder = run(keys("dpo", **plain | options, train_data_path=data, save_steps=1))
    policy = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), folder / "checkpoint-1")

    def reply_logprobs(model, side):
        found = [conversation(row["prompt"], row[side]) for row in rows]
        return [-losses(model, ids)[learnt[1:]] for ids, learnt in found]

    reduce = torch.mean if "loss_type" in options else torch.sum
    chosen, rejected = (
        torch.stack(
            [
                reduce(now - then)
                for now, then in zip(reply_logprobs(policy, side), reply_logprobs(make_model(), side), strict=True)
            ]
        )
        for side in ("chosen", "rejected")
    )
    margin = chosen - rejected
    expected = (margin - 1 / (2 * 0.5)).square().mean()
    if "loss_type" not in options:
        expected = -(0.8 * logsigmoid(0.5 * margin) + 0.2 * logsigmoid(-0.5 * margin)).mean()
        expected -= 0.7 * torch.cat(reply_logprobs(policy, "chosen")).mean()
    assert margin.abs().min() > 0.01
    assert read_lines(folder / "metrics.jsonl")[1]["loss"] == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("divergence", "architecture"), [("forward_kl", "qwen3"), ("reverse_kl", "gemma2"), ("jsd", "qwen3")]
)
def test_distillation(keys, chats, tmp_path, divergence, architecture):
    """Gemma 2's attention cannot be packed, so that teacher runs padded beside a packed student."""
    teacher_folder = save_model(tmp_path / "other", architecture, vocab_size=400)
    options = {"teacher_model_name": teacher_folder, "divergence": divergence, "on_policy_share": 0}
    folder = run(keys("distill", **ONE_STEP, **options, train_data_path=chats))
    student, teacher, terms = make_model(), AutoModelForCausalLM.from_pretrained(teacher_folder), []
    for ids, learnt in (conversation(*chat) for chat in CHATS):
        q, p = (
            torch.distributions.Categorical(logits=m(ids[None]).logits[0, :-1, :384] / 2) for m in (student, teacher)
        )
        kl, middle = torch.distributions.kl_divergence, torch.distributions.Categorical(probs=(p.probs + q.probs) / 2)
        soft = {"forward_kl": kl(p, q), "reverse_kl": kl(q, p), "jsd": (kl(p, middle) + kl(q, middle)) / 2}[divergence]
        terms.append((0.7 * 2**2 * soft + 0.3 * losses(student, ids))[learnt[1:]])
    assert first_loss(folder) == pytest.approx(torch.cat(terms).mean().item(), rel=1e-4)


def test_rejection_has_the_cross_entropy_of_what_it_keeps_and_saves_that_for_sft(keys, tmp_path, monkeypatch):
    """One reply is rejected, one is cut off, and one is a copy."""
    replies = [tokens(text) for text in (" It is two</s>", " Ten</s>", " It is two</s>", " It is two and")]
    monkeypatch.setattr(Sampler, "generate", lambda *args: list(map(Completion, replies)))
    (tmp_path / "r.py").write_text("def two(completions): return [float('two' in str(each)) for each in completions]")
    data = write_rows(tmp_path / "p.jsonl", [{"question": "Add 1.", "answer": 2}])
    folder = run(
        keys(
            "rejection",
            **ONE_STEP,
            train_data_path=data,
            reward_funcs=[f"{tmp_path}/r.py:two"],
            steps_per_round=1,
            min_reward=1,
        )
    )
    ids, learnt = conversation("Add 1.", "It is two")
    assert first_loss(folder) == pytest.approx(losses(make_model(), ids)[learnt[1:]].mean().item(), rel=1e-5)
    assert [row["completion"][0]["content"] for row in read_lines(folder / "kept.jsonl")] == [" It is two"]
    assert (
        first_loss(run(keys("sft", train_data_path=str(folder / "kept.jsonl"), output_dir=str(tmp_path / "sft")))) > 0
    )


def test_a_round_that_keeps_nothing_changes_nothing(keys):
    assert not any(
        value.any() for name, value in saved_weights(run(keys("rejection", min_reward=9))).items() if "lora_B" in name
    )


def test_gae_by_hand():
    rewards, values = torch.tensor([[0.0, 1, 2], [3, 0, 0]]), torch.tensor([[0.5, 1, 4], [1, 0, 0]])
    # With gamma 0.5 the first row's errors are 0, 2 and -2, and each advantage adds 0.4 times the next.
    torch.testing.assert_close(train_ppo.gae(rewards, values, 0.5, 0.8), torch.tensor([[0.48, 1.2, -2], [2, 0, 0]]))


@pytest.mark.parametrize(("estimator", "penalty"), [("k1", 0.5), ("k3", math.exp(-0.5) - 0.5)])
def test_ppos_rewards_by_hand(keys, estimator, penalty):
    options = {"kl_estimator": estimator, "kl_coef": 0.1, "lam": 1, "missing_eos_penalty": 2, "normalize_rewards": True}
    mask, values = torch.tensor([[1.0, 1], [1, 0]]), torch.tensor([[0.25, 0.5], [1, 0]])
    given = torch.tensor([3.0, 2]), torch.tensor([1.0, 0]), 0.5 * mask, values, mask  # scores 1 and 2, so -1 and 1
    advantages, returns, _ = recipe_of(keys("ppo", **options, whiten_advantages=False)).estimate(*given)
    expected = torch.tensor([[-1 - 0.2 * penalty, -1 - 0.1 * penalty], [1 - 0.1 * penalty, 0]])
    torch.testing.assert_close((returns, advantages), (expected, expected - values))
    whitened, raw = recipe_of(keys("ppo", **options)).estimate(*given)[0][mask.bool()], advantages[mask.bool()]
    torch.testing.assert_close(whitened, (raw - raw.mean()) / raw.std(correction=0))


def test_ppos_clipped_losses_by_hand(keys):
    recipe, ratios = recipe_of(keys("ppo", vf_coef=2)), torch.tensor([1.5, 1.5, 0.5, 0.5])
    loss = recipe.policy_loss(ratios.log(), torch.zeros(4), torch.tensor([1.0, -1, 1, -1]))
    torch.testing.assert_close(loss, torch.tensor([-1.2, 1.5, -0.5, 0.8]))
    loss = recipe.value_loss(torch.tensor([1.0, 1, 0.1]), torch.zeros(3), torch.tensor([1.0, -1, 1]))
    torch.testing.assert_close(loss, torch.tensor([0.8**2, 2**2, 0.9**2]))


def test_ppos_first_step_has_the_loss_of_its_rewards_and_moves_the_value_head_at_its_own_rate(keys):
    """Every reward is 0.1, every value 0, and the policy is the reference. So each token's return is 0.1."""
    constant = [keys("ppo")["reward_funcs"][0].replace("checksum", "constant")]
    folder = run(keys("ppo", reward_funcs=constant, lam=1, whiten_advantages=False, max_steps=1, temperature=0.7))
    (metrics,) = read_lines(folder / "metrics.jsonl")
    assert (metrics["kl"], metrics["clip_ratio"]) == (0, 0)
    assert metrics["loss"] == pytest.approx(-0.1 + 0.1 * 0.5 * 0.1**2, rel=1e-4)
    head = torch.load(folder / "checkpoint-1/loop_state_0.pt")["value_head"]
    assert head[-1].item() == pytest.approx(0.01, rel=1e-3)  # Adam's first step is its rate
    assert all("lora_" in name for name in saved_weights(folder))
