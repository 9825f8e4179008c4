"""Score held-out prompts that have no gold answer, by what a reward model makes of the greedy replies."""

from typing import Any

from accelerate.utils import gather_object

from grpokit.config.keys import SharedConfig
from grpokit.data.problems import Problem
from grpokit.evaluation.estimates import ratio_estimate
from grpokit.evaluation.file import FORMAT_VERSION, Scores, row_identity
from grpokit.ranks import rank_slice
from grpokit.rollout.sampler import Sampler
from grpokit.scoring.reward_model import reward_model


def evaluate_reward(sampler: Sampler, rows: list[Problem], config: SharedConfig) -> Scores:
    """Every rank calls this."""
    prompts = [row["prompt"] for row in rank_slice(rows)]
    prompt_ids = sampler.codec.encode(prompts)
    completions = sampler.generate(prompt_ids, sampler.sampling.greedy())
    texts = [sampler.text(ids, done.token_ids) for ids, done in zip(prompt_ids, completions, strict=True)]
    score = reward_model(config, sampler.model.device, sampler.model.get_input_embeddings().weight.dtype)
    values = score(prompts, [[{"role": "assistant", "content": text}] for text in texts])
    results: list[Any] = [
        row_identity(row) | {"completion": text, "value": value, "weight": 1}
        for row, (text, value) in zip(rows, gather_object(list(zip(texts, values, strict=True))), strict=False)
    ]
    mean, interval, _ = ratio_estimate([result["value"] for result in results], [1] * len(results))
    scores = {"measure": "reward", "n": len(results), "reward": mean, "intervals": {"reward": interval}}
    return {"format_version": FORMAT_VERSION, **scores, "rows": results}
