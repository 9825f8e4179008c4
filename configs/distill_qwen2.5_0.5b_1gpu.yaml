# Qwen2.5-3B teaches Qwen2.5-0.5B on GSM8K, on one GPU.
recipe: distill
model_name: Qwen/Qwen2.5-0.5B-Instruct
train_data_path: openai/gsm8k
eval_data_path: openai/gsm8k
dataset_config: main
output_dir: outputs/distill-qwen2.5-0.5b

teacher_model_name: Qwen/Qwen2.5-3B-Instruct
gpu_memory_utilization: 0.2
max_prompt_length: 512
max_completion_length: 512
max_seq_length: 1024

lora_rank: 32
lora_alpha: 32
learning_rate: 1.0e-4

# Half of the replies are GSM8K's worked solutions, and half are the student's own.
on_policy_share: 0.5
ce_weight: 0.25

per_device_train_batch_size: 2
gradient_accumulation_steps: 16
num_train_epochs: 2
