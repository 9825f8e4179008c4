# Word problems whose numbers need a calculator, on a CPU. `make demo-tools` runs this, after its warm start.
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
init_adapter: outputs/tools-warm-start/adapter
backend: transformers
dtype: float32
use_vllm: false
train_data_path: outputs/tools-data/train.jsonl
eval_data_path: outputs/tools-data/test.jsonl
output_dir: outputs/tools-demo

system_prompt: Give the result as <answer>...</answer>.
tools: [calculator]
max_turns: 2
max_completion_length: 56
reward_funcs: [correctness_reward_func]

# 4 prompts with 8 completions each, a step.
num_generations: 8
per_device_train_batch_size: 8
gradient_accumulation_steps: 4
max_steps: 10

lora_alpha: 32
learning_rate: 2.0e-4
adam_beta1: 0.6
lr_scheduler_type: linear
warmup_ratio: 0
