# One-step word problems on a CPU. `make demo` runs this.
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
backend: transformers  # these two keep the demo alike on every machine
use_vllm: false
train_data_path: data/train.jsonl
eval_data_path: data/test.jsonl
output_dir: outputs/demo

# One example for each operation. Of the prompts that we tried, the untrained model does best with this one.
examples:
  - question: A farmer has 45 hens and buys 13 more. How many hens does the farmer have?
    reasoning: 45 + 13 = 58.
    answer: 58
  - question: A bus carries 57 people, and 14 get off. How many people are on the bus?
    reasoning: 57 - 14 = 43.
    answer: 43
  - question: A garden has 3 trees with 15 pears on each tree. How many pears are there?
    reasoning: 3 * 15 = 45.
    answer: 45
  - question: A baker puts 52 rolls on 4 trays, the same number on each. How many rolls are on a tray?
    reasoning: 52 / 4 = 13.
    answer: 13
max_completion_length: 40

# The examples already teach the format, so it needs only enough reward to keep it.
reward_funcs: [correctness_reward_func, strict_format_reward_func]

# Warm sampling keeps the model trying all four operations, and min_p keeps it from trying nonsense.
temperature: 1.2
min_p: 0.1

# 8 prompts with 8 completions each, a step.
num_generations: 8
per_device_train_batch_size: 8
gradient_accumulation_steps: 8
max_tokens_per_pass: 1536
max_steps: 32

# The demo shows what GRPO alone does, in a run that is too short for a warm-up.
warm_start: false
lr_scheduler_type: linear
warmup_ratio: 0
