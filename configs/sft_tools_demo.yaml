# The first half of `make demo-tools`. SmolLM2 has never seen a tool call, so this shows it some, on small numbers.
recipe: sft
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
backend: transformers
dtype: float32
use_vllm: false
train_data_path: outputs/tools-data/warm_start.jsonl
output_dir: outputs/tools-warm-start

system_prompt: Give the result as <answer>...</answer>.
per_device_train_batch_size: 8
gradient_accumulation_steps: 1
max_steps: 18

lora_alpha: 32
learning_rate: 1.0e-3
adam_beta1: 0.6
lr_scheduler_type: linear
warmup_ratio: 0
