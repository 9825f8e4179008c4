"""Training over several turns learns from exactly the tokens that were sampled, in the context that they had."""

import io
import json
from pathlib import Path

import pytest
import torch
from tokenizers import normalizers
from trl.chat_template_utils import qwen3_chat_template

from grpokit.cli.main import main
from grpokit.engines import prefix_cache as memory
from grpokit.engines.native import NativeEngine
from grpokit.rollout.episodes import collect
from grpokit.rollout.groups import rollouts_of
from tests.rollout.scripted import Dialogue, Endless, sampler_for
from tests.tiny import ROOT, TRUST, assert_same_weights, make_model, make_tokenizer, read_lines, save_model
from tests.training.fixed_runs import one_step

DIALOGUE = f"{ROOT}/tests/rollout/scripted.py:Dialogue"


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Qwen3's template strips earlier thinking. The tokenizer lowers capitals, so it does not round-trip."""
    tokenizer = make_tokenizer(
        chat_template=qwen3_chat_template.replace("<|im_end|>", "</s>").replace("<|im_start|>", "<s>")
    )
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("thinker"))
    make_model("qwen3").save_pretrained(folder)
    return str(folder)


def plain_logprobs(model, rollout):
    ids = torch.tensor([rollout.prompt_ids + rollout.token_ids])
    logprobs = model(input_ids=ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
    return logprobs[len(rollout.prompt_ids) - 1 :, 0][
        torch.tensor([turn.sampled for turn in rollout.turns for _ in turn.token_ids])
    ]


def assert_the_sampler_agrees(model, rollouts):
    for rollout in rollouts:
        assert [turn.sampled for turn in rollout.turns] == [True, False, True, False, True]
        reported = torch.tensor([value for turn in rollout.turns for value in turn.logprobs or ()])
        torch.testing.assert_close(reported, plain_logprobs(model, rollout), atol=1e-4, rtol=0)


@pytest.mark.parametrize("engine", ["native", "hf"])
def test_the_gradient_is_that_of_the_sampled_tokens_alone(keys, thinker, engine):
    given = keys(model_name=thinker, rollout_engine=engine, environment=Endless, max_turns=3)
    reference, groups, gradient, trainer = one_step(given)
    tokenizer = trainer.processing_class

    rollouts = rollouts_of(groups)
    sampled = [turn.token_ids for rollout in rollouts for turn in rollout.turns if turn.sampled]
    assert any(tokenizer.encode(tokenizer.decode(ids)) != ids for ids in sampled)
    assert_the_sampler_agrees(reference, rollouts)
    assert trainer.state.log_history[0]["sampling/sampling_logp_difference/max"] < 1e-4
    assert trainer.state.log_history[0]["completions/mean_length"] == sum(map(len, sampled)) / 8
    for group in groups:
        for rollout in group.rollouts:
            advantage = rollout.reward - sum(each.reward for each in group.rollouts) / 4
            (-advantage * plain_logprobs(reference, rollout).sum() / sum(map(len, sampled))).backward()
    expected = torch.cat([each.grad.flatten() for each in reference.parameters() if each.requires_grad])
    torch.testing.assert_close(gradient, expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("share", [0.2, 0], ids=["with room", "with no room"])
@pytest.mark.parametrize("static", [False, True], ids=["as on a CPU", "as on a GPU"])
@pytest.mark.parametrize("architecture", ["mistral", "gemma3"])
def test_our_engine_reads_each_token_once_while_it_has_room(keys, tmp_path, monkeypatch, architecture, static, share):
    sampler = sampler_for(keys(model_name=save_model(tmp_path / "m", architecture), environment=Endless, max_turns=3))
    sampler.engine, counts, real = NativeEngine(sampler.model, static), [], memory.Prefill.__init__
    monkeypatch.setattr(memory, "MEMORY_SHARE", share)
    monkeypatch.setattr(
        memory.Prefill, "__init__", lambda own, *more: real(own, *more) or counts.append(len(own.fresh))
    )
    problems = [{"prompt": [{"role": "user", "content": word * 40}]} for word in ("Ava ", "Ben ")]
    rollouts = rollouts_of(collect(sampler, problems, 3))
    with torch.no_grad():
        assert_the_sampler_agrees(sampler.model, rollouts)
    inserted = sum(len(rollout.turns[3].token_ids) + 2 for rollout in rollouts)  # and the last tokens of a turn
    assert (counts[2] <= inserted) == bool(share)


def test_a_dialogue_resumes_bit_for_bit_and_every_command_knows_its_turns(keys, train, tmp_path, monkeypatch, capsys):
    config = {"environment": DIALOGUE, "tools": "calculator", "eval_metric": DIALOGUE, "eval_fraction": 0.03}
    config |= {"lr_scheduler_type": "constant", "reward_weights": [2], "max_prompt_length": 900}
    train(**config, max_steps=1)
    assert_same_weights(run := train(**config), train(**config, output_dir=tmp_path / "unbroken"))
    samples, metrics = read_lines(run / "samples.jsonl")[-8:], read_lines(run / "metrics.jsonl")[-1]
    assert metrics["episodes/turns"] == sum((len(each["completion"]) + 1) / 2 for each in samples) / 8 > 1
    for sample in samples:
        assert sample["prompt"][-1]["content"].endswith("? Go on.")
        assert sample["reward"] == pytest.approx(2 * sample["rewards"]["checksum"] + sample["rewards"]["Dialogue"])
    page = (run / "report.html").read_text()
    assert all(text in page for text in ("[user] That is reply 1.", "Turns in an episode", "calculator errors"))

    main(
        [
            "eval",
            "--config",
            str(run / "config.yaml"),
            "--adapter",
            str(run),
            "--out",
            str(tmp_path / "scores.json"),
            TRUST,
        ]
    )
    assert (
        json.loads((tmp_path / "scores.json").read_text())["problems"]
        == json.loads((run / "eval_after.json").read_text())["problems"]
    )
    capsys.readouterr()
    main(["check", "--config", str(run / "config.yaml"), "--json"])
    assert "Work out an arithmetic expression" in json.loads(capsys.readouterr().out)["prompt"]
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello?\n" * 6))
    main(["chat", str(run), TRUST])
    assert "[user] That is reply 1." in capsys.readouterr().out


def test_a_reward_reads_each_rollouts_environment_and_a_fault_in_one_saves_the_run(train, refusal, tmp_path):
    resets = []

    class Faulty(Dialogue):
        def respond(self, text):
            return super().respond(text) if len(resets) < 2 else 1 / 0

    def counted(completions, environments, trainer_state):
        if trainer_state.max_steps == 2:  # not in the audit
            assert [len(each.replies) for each in environments] == [(len(each) + 1) // 2 for each in completions]
            resets.extend("ab")
        return [len(each.replies) for each in environments]

    message = refusal(train, environment=Faulty, reward_funcs=[counted])
    assert f"Faulty.respond raised ZeroDivisionError: “division by zero” ({Path(__file__)}, line" in message
    assert "The run is saved at step 1" in message
