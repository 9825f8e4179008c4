"""Count the tokens that an update computes on the standard workload, in each layout."""

import argparse
import tempfile
from pathlib import Path

import torch

from benchmarks.speed_worker import GROUP, PROMPTS, WORKLOADS, grpokit_trainer
from grpokit.forward.micro_batches import plan_examples
from grpokit.forward.packing import PackedRow
from grpokit.rollout.episodes import collect
from grpokit.rollout.groups import rollouts_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, default=Path("../shared/data/gsm8k/train.jsonl"))
    with tempfile.TemporaryDirectory() as folder:
        given = {"workload": "standard", "folder": folder, "steps": 1, "seed": 0, "checkpointing": False}
        options = argparse.Namespace(**vars(parser.parse_args()), **WORKLOADS["standard"], **given)
        trainer = grpokit_trainer(options)
        groups = collect(trainer.sampler, trainer.groups.selector.rows[:PROMPTS], GROUP)
    examples = [example for rollout in rollouts_of(groups) for example in rollout.examples()]
    budget = options.batch * trainer.run_config.max_seq_length  # as on a GPU
    padded = sum(len(part) * len(part[-1]["input_ids"]) for part in plan_examples(examples, budget, options.batch))
    parts = ([each["input_ids"][:-1] for each in part] for part in plan_examples(examples, budget, None))
    packed = sum(PackedRow(part, torch.device("cpu")).input_ids.numel() for part in parts)
    flat = sum(len(each["input_ids"]) for each in examples)
    print(f"Padded: {padded:,} tokens. In one row, with nothing shared: {flat:,}. Packed as we do: {packed:,}.")


if __name__ == "__main__":
    main()
