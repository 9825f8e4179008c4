# DPO on GSM8K on one GPU, with pairs built from rollouts. For a file of pairs, remove pair_source.
recipe: dpo
model_name: Qwen/Qwen2.5-1.5B-Instruct
train_data_path: openai/gsm8k
eval_data_path: openai/gsm8k
dataset_config: main
output_dir: outputs/dpo-qwen2.5-1.5b

examples:
  - question: A crate holds 12 jars. A shop buys 4 crates and sells 15 jars. How many jars are left?
    reasoning: |
      The shop buys 4 * 12 = 48 jars.
      After selling 15, it has 48 - 15 = 33.
    answer: 33
max_prompt_length: 512
max_completion_length: 512
max_seq_length: 1024

lora_rank: 32
lora_alpha: 32
learning_rate: 2.0e-5

pair_source: rollouts
beta: 0.1
nll_weight: 1.0

# A round is 128 prompts with 8 completions each, and gives at most one pair for each prompt.
num_generations: 8
per_device_train_batch_size: 8
gradient_accumulation_steps: 16
steps_per_round: 8
max_steps: 400
