# A game over several turns, on a CPU. tools/guessing.py holds its rules and its reward.
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
train_data_path: data/guessing.jsonl
eval_fraction: 0.25
output_dir: outputs/guessing

environment: GuessingGame
max_turns: 4
max_completion_length: 12

num_generations: 8
per_device_train_batch_size: 8
gradient_accumulation_steps: 4
max_steps: 20
learning_rate: 3.0e-4
warmup_ratio: 0
