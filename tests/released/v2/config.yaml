backend: transformers
beta: 0.1
dtype: float32
eval_fraction: 0.2
eval_metric: reward.py:checksum
gradient_accumulation_steps: 2
ignore_checks:
- wrong_answers
- short_completions
learning_rate: 0.01
lora_rank: 4
max_completion_length: 12
max_steps: 4
model_name: model
num_generations: 4
num_iterations: 2
output_dir: run
per_device_train_batch_size: 4
reward_funcs:
- reward.py:checksum
- xmlcount_reward_func
reward_options:
  checksum:
    api_key: made-up-for-a-test
save_steps: 1
save_total_limit: 1
train_data_path: rows.jsonl
warmup_ratio: 0
