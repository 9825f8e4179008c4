"""Record stock TRL's gradient on fixed completions about pictures. It runs as a script."""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model

from tests.images.tiny_vision import FAMILIES, make_vision_model, picture
from tests.training.stock_gradients import Recorder, fixed_completions, reward

OPTIONS = {"num_generations": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 4, "beta": 0.5}
OPTIONS |= {"max_completion_length": 12, "max_steps": 2, "optim": "sgd", "learning_rate": 0.05, "seed": 3}
OPTIONS |= {"lr_scheduler_type": "constant", "max_grad_norm": 0, "gradient_checkpointing": False}
ASKED = [{"role": "user", "content": "What is it?"}]
DATASET = Dataset.from_list([{"prompt": ASKED, "image": picture(n), "n": n} for n in range(8)])


def lora_model(family):
    model, processor = make_vision_model(family)
    targets = r".*(language|text)_model.*\.(q_proj|v_proj|down_proj)"
    return get_peft_model(model, LoraConfig(r=4, target_modules=targets, init_lora_weights=False)), processor


def main(folder):
    import trl

    class Stock(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            return fixed_completions(prompt_ids), None

    results = {}
    for family in FAMILIES:
        recorder, (model, processor) = Recorder(), lora_model(family)
        processor.tokenizer.padding_side = "left"  # as TRL sets it where it loads the processor
        args = trl.GRPOConfig(folder, use_cpu=True, bf16=False, report_to=[], save_strategy="no", **OPTIONS)
        Stock(model, [reward], args, DATASET, processing_class=processor, callbacks=[recorder]).train()
        results[family] = recorder.gradients
    torch.save(results, f"{folder}/stock.pt")


if __name__ == "__main__":
    main(sys.argv[1])
