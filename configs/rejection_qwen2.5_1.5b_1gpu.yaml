# Rejection sampling on GSM8K, on one GPU.
recipe: rejection
model_name: Qwen/Qwen2.5-1.5B-Instruct
train_data_path: openai/gsm8k
eval_data_path: openai/gsm8k
dataset_config: main
output_dir: outputs/rejection-qwen2.5-1.5b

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
learning_rate: 5.0e-5

# A round is 128 prompts with 8 completions each.
num_generations: 8
per_device_train_batch_size: 8
gradient_accumulation_steps: 16
steps_per_round: 8
max_steps: 400
