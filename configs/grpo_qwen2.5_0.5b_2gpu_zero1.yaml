# GSM8K on 2 GPUs, training all the weights, with the optimiser split between them.
#   grpokit train --nproc 2 --config configs/grpo_qwen2.5_0.5b_2gpu_zero1.yaml
model_name: Qwen/Qwen2.5-0.5B-Instruct
sharding: zero1
full_finetuning: true
gpu_memory_utilization: 0.3
train_data_path: openai/gsm8k
eval_data_path: openai/gsm8k
dataset_config: main
output_dir: outputs/gsm8k-qwen2.5-0.5b-zero1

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
gradient_accumulation_steps: 4
max_steps: 300
