# The worked solutions of the bundled problems, on a CPU. The prompt is the format instruction alone.
recipe: sft
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
backend: transformers
dtype: float32
use_vllm: false
train_data_path: data/train.jsonl
eval_data_path: data/test.jsonl
output_dir: outputs/sft-demo

max_completion_length: 48
per_device_train_batch_size: 8
gradient_accumulation_steps: 1
max_steps: 24

# A high rate and little momentum, because the run is very short.
lora_alpha: 32
learning_rate: 1.0e-3
adam_beta1: 0.6
lr_scheduler_type: linear
warmup_ratio: 0
