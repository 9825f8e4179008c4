# GSM8K's worked solutions on one GPU, as a warm start for GRPO.
recipe: sft
model_name: Qwen/Qwen2.5-1.5B-Instruct
train_data_path: openai/gsm8k
eval_data_path: openai/gsm8k
dataset_config: main
output_dir: outputs/sft-qwen2.5-1.5b

load_in_4bit: true
max_prompt_length: 512
max_completion_length: 512
max_seq_length: 1024

lora_rank: 32
lora_alpha: 32
learning_rate: 2.0e-4
min_learning_rate: 2.0e-5

per_device_train_batch_size: 8
gradient_accumulation_steps: 2
num_train_epochs: 1
