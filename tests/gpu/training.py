"""Whole runs of a recipe, on the models that the runner has written."""

import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from statistics import fmean
from unittest import mock

from conf_train import load_config

ROOT = Path(__file__).parents[2]
END_TOKEN = 2
GAP = "sampling/sampling_logp_difference/mean"


def picking_even(client, model):
    """An agent that asks for a digit under a schema, and is paid if it is even."""
    schema = {"type": "json_schema", "json_schema": {"name": "digit", "schema": {"enum": list(range(10))}}}
    messages = [{"role": "user", "content": "Pick a digit."}]
    reply = client.chat.completions.create(model=model, messages=messages, response_format=schema)
    return int(reply.choices[0].message.content) % 2 == 0


def ending(completion_ids):
    """Rejection sampling keeps no completion that is cut off, so its task is to end in time."""
    return [float(ids[-1] == END_TOKEN) for ids in completion_ids]


def task_keys(task, folder):
    if task == "ending":
        return {"reward_funcs": [ending], "max_completion_length": 32, "ignore_checks": ["wrong_answers"]}
    if task == "images":
        from tests.images.tiny_vision import save_vision_model, write_pictured

        return {
            "model_name": save_vision_model(f"{folder}/vlm", "qwen2_5_vl"),
            "train_data_path": write_pictured(Path(folder)),
        }
    return {"agent": picking_even, "reward_funcs": [], "max_turns": 1} if task == "agent" else {}


def learn(folder, task=None, **keys):
    """The tiny model learns to say odd tokens, in a run that is stopped halfway and continued."""
    run = Path(folder, "-".join(map(str, ["run", task, *keys.values()])))
    keys = (
        {
            "model_name": f"{folder}/tiny",
            "backend": "transformers",
            "rollout_engine": "native",
            "train_data_path": ROOT / "data/train.jsonl",
            "output_dir": run,
            "system_prompt": None,
            "reward_funcs": f"{ROOT}/grpokit/checks/random_model.py:odd_tokens",
            "gpu_memory_utilization": 0.3,
            "num_generations": 32,
            "per_device_train_batch_size": 32,
            "max_completion_length": 4,
            "learning_rate": 5e-3,
            "lr_scheduler_type": "constant",
            "warmup_ratio": 0,
            "validation_rows": 0,
        }
        | task_keys(task, folder)
        | keys
    )
    steps = 150 if keys["learning_rate"] == "auto" else 30  # it moves a model more gently than the fixed rate here
    for limit in (steps,) if keys["rollout_engine"] == "vllm" else (steps // 2, steps):  # one vLLM a process
        config = load_config(**keys, max_steps=limit)
        with mock.patch("grpokit.training.update_proofs.MIN_GAIN", float("inf")):  # a tiny model is faster padded
            import_module(f"train_{config.recipe}").ModelTrainer(config).main()
    metrics = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    first, last = (fmean(row["reward"] for row in rows) for rows in (metrics[:3], metrics[-3:]))
    proofs = json.loads((run / "run.json").read_text())["proofs"]
    print(json.dumps(proofs, indent=1), file=sys.stderr)
    failed = {name: each["finding"] for name, each in proofs.items() if not each["passed"]}
    assert not failed, f"a fast path failed its proof: {failed}"
    gaps = [row[GAP] for row in metrics if GAP in row]
    found = f"reward {first:.2f} to {last:.2f}" + (f", largest gap {max(gaps):.2g}" if gaps else "")
    assert [row["step"] for row in metrics] == list(range(1, steps + 1))
    assert last > first + 0.1, f"the task was not learnt: {found}"
    assert max(gaps, default=0) < 0.1, f"the sampler and the trainer differ: {found}"
    return found


def speed(folder, peer="trl"):
    """The benchmark's standard workload, on the model of real shape. The first step warms up, and is not counted."""
    import torch

    has_gpu = torch.cuda.is_available()
    options = {"model": f"{folder}/real", "data": str(ROOT / "data/train.jsonl"), "workload": "standard", "batch": 8}
    options |= {"tokens": 200 if has_gpu else 8, "dtype": "bfloat16" if has_gpu else "float32", "mode": "generate"}
    options |= {"checkpointing": False, "steps": 3, "seed": 0, "trial": False}
    options["keys"] = {"backend": "transformers", "rollout_engine": "native"}
    if peer == "unsloth":  # both with its vLLM and its checkpointing, as its notebooks have it
        options |= {"mode": "vllm", "checkpointing": True, "keys": {"backend": "unsloth", "rollout_engine": "vllm"}}
    # Without Triton, the pinned TRL cannot train. `make test` installs a release that can.
    older = [] if has_gpu else ["env", f"PYTHONPATH={sys.prefix}/peers/trl-1.14.2"]
    found = []
    for trainer, prefix in (("grpokit", []), (peer, older)):
        command = [*prefix, sys.executable, "-m", "benchmarks.speed_worker", json.dumps(options | {"trainer": trainer})]
        timed = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
        step, rollout = (fmean(timed[phase][1:]) for phase in ("step", "rollout"))
        found.append(f"{trainer}: rollout {rollout:.2f} s, update {step - rollout:.2f} s, {timed['peak_gb']:.1f} GB")
    return "; ".join(found)


if __name__ == "__main__":
    print(globals()[sys.argv[1]](sys.argv[2], **json.loads(sys.argv[3])))
