"""Do a whole job with stock TRL or Unsloth, as a script of one's own would. `benchmarks.job` starts this.

It scores the held-out rows, takes supervised steps, scores them again, takes GRPO's steps, and scores them once more.
"""

import json
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import rewards
from benchmarks.speed_worker import peer_model, peer_options
from grpokit.answers.grader import is_leniently_correct

SCORED_AT_ONCE = 128


def accuracy(model: Any, tokenizer: Any, rows: list[dict[str, Any]], max_tokens: int) -> float:
    """Return the greedy accuracy with tags ignored, by our grader."""
    model.eval()
    right = []
    for start in range(0, len(rows), SCORED_AT_ONCE):
        batch = rows[start : start + SCORED_AT_ONCE]
        prompts = [row["prompt"] for row in batch]
        texts = tokenizer.apply_chat_template(prompts, tokenize=False, add_generation_prompt=True)
        inputs = tokenizer(texts, padding=True, padding_side="left", add_special_tokens=False, return_tensors="pt")
        output = model.generate(**inputs.to(model.device), max_new_tokens=max_tokens, do_sample=False, use_cache=True)
        replies = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        right += [is_leniently_correct(text, row["answer"], row=row) for text, row in zip(replies, batch, strict=True)]
    return fmean(right)


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text())
    model, tokenizer = peer_model(job["trainer"], job["model"], job["dtype"], job["mode"], checkpointing=False)
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

    shared = job["shared"] | {"gradient_checkpointing": False, "report_to": [], "save_strategy": "no"}
    hardware, sampling = peer_options(job["dtype"], job["mode"])
    times, scores = {"start-up": time.time()}, []

    def score(stage: str) -> None:
        scores.append(accuracy(model, tokenizer, job["held_out"], job["grpo"]["max_completion_length"]))
        times[f"score {stage}"] = time.time()

    score("before")
    args = SFTConfig(**shared | hardware | job["sft"])
    SFTTrainer(model, args, train_dataset=Dataset.from_list(job["taught"]), processing_class=tokenizer).train()
    times["warm start"] = time.time()
    score("after the warm start")
    args = GRPOConfig(**shared | hardware | sampling | job["grpo"])
    functions = [getattr(rewards, name) for name in job["rewards"]]
    GRPOTrainer(model, functions, args, Dataset.from_list(job["train"]), processing_class=tokenizer).train()
    times["GRPO"] = time.time()
    score("after")
    print("\n" + json.dumps({"times": times, "scores": scores}))


if __name__ == "__main__":
    main()
