# The cure for a cold start, part 1: with the format instruction alone, this model never writes the format.
# Then run grpo_smollm2_gsm8k_cpu.yaml.
recipe: sft
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
backend: transformers
dtype: float32
train_data_path: openai/gsm8k
dataset_config: main
eval_fraction: 0.0134  # 100 problems, the same in both parts
output_dir: outputs/gsm8k-warm-start

max_completion_length: 160
token_weights: {"</reasoning>": 4}  # so small a model tends to reason in circles, and never reach the answer

per_device_train_batch_size: 4
gradient_accumulation_steps: 1
max_steps: 20

# A high rate and little momentum, because the run is very short.
lora_alpha: 32
learning_rate: 1.0e-3
adam_beta1: 0.6
lr_scheduler_type: linear
warmup_ratio: 0
