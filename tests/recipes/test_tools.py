"""Every recipe that samples can use tools, because all of them draw on one feed."""

import pytest

from grpokit.engines.interface import Completion
from grpokit.rollout.sampler import Sampler
from grpokit.training import step
from tests.recipes.keys import run
from tests.rollout.test_episodes import call
from tests.tiny import make_tokenizer, read_lines, saved_weights


@pytest.mark.parametrize("variant", ["rejection", "dpo from rollouts", "ppo"])
def test_a_recipe_learns_from_its_calls_and_replies_and_not_from_the_results(keys, monkeypatch, variant):
    tokenizer, learnt, update = make_tokenizer(), [], step.update

    def generate(sampler, prompts, sampling=None):
        texts = [
            f"It is {row}." if "7006652" in tokenizer.decode(prompt) else call(expression="1234 * 5678")
            for row, prompt in enumerate(prompts)
        ]
        sampled = (tokenizer.encode(text + tokenizer.eos_token, add_special_tokens=False) for text in texts)
        return [Completion(sampling.trim(ids)) for ids in sampled]

    def recorded(runner, model, objective, minibatches):
        learnt.extend(side for each in minibatches[0].global_examples for side in each.get("pair", [each]))
        return update(runner, model, objective, minibatches)

    monkeypatch.setattr(Sampler, "generate", generate)
    monkeypatch.setattr(step, "update", recorded)
    folder = run(keys(variant, tools=["calculator"], max_completion_length=200, max_turns=2))

    assert learnt
    for example in learnt:
        seen, taught = (tokenizer.decode([i for i in example[name] if i >= 0]) for name in ("input_ids", "labels"))
        assert "7006652" in seen
        assert "7006652" not in taught
        assert "1234 * 5678" in taught
        assert "It is" in taught
    assert read_lines(folder / "metrics.jsonl")[0]["episodes/turns"] == 2
    assert all(weight.any() for name, weight in saved_weights(folder).items() if "lora_B" in name)
