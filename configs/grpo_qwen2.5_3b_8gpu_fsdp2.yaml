# GSM8K on 8 GPUs, training all the weights, split between them.
#   grpokit train --nproc 8 --config configs/grpo_qwen2.5_3b_8gpu_fsdp2.yaml
model_name: Qwen/Qwen2.5-3B-Instruct
sharding: fsdp2
full_finetuning: true
gpu_memory_utilization: 0.3
train_data_path: openai/gsm8k
eval_data_path: openai/gsm8k
dataset_config: main
output_dir: outputs/gsm8k-qwen2.5-3b-fsdp2

# An example gives the format rewards something to pay for from the first step.
examples:
  - question: A crate holds 12 jars. A shop buys 4 crates and sells 15 jars. How many jars are left?
    reasoning: |
      The shop buys 4 * 12 = 48 jars.
      After selling 15, it has 48 - 15 = 33.
    answer: 33
max_prompt_length: 512
max_completion_length: 512

learning_rate: 1.0e-6

# 8 prompts with 8 completions each, a step, over all the GPUs.
num_generations: 8
per_device_train_batch_size: 8
gradient_accumulation_steps: 1
max_steps: 300
