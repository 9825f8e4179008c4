# PPO on GSM8K, on one GPU.
recipe: ppo
model_name: Qwen/Qwen2.5-1.5B-Instruct
train_data_path: openai/gsm8k
eval_data_path: openai/gsm8k
dataset_config: main
output_dir: outputs/ppo-qwen2.5-1.5b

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

normalize_rewards: true
missing_eos_penalty: 1.0
kl_coef: 0.01
kl_estimator: k3

# A round is 128 completions: two passes over them, of two steps each.
per_device_train_batch_size: 8
gradient_accumulation_steps: 8
steps_per_round: 2
num_iterations: 2
max_steps: 600
