# A short run on GSM8K in which a small model learns the format and no more. It also gives the prompt for the scores
# in docs/performance.md. The data is GSM8K's train.jsonl.
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
backend: transformers
dtype: float32
train_data_path: ../shared/data/gsm8k/train.jsonl
eval_fraction: 0.0064  # 48 problems
output_dir: outputs/gsm8k-trial

examples:
  - question: A crate holds 12 jars. A shop buys 4 crates and sells 15 jars. How many jars are left?
    reasoning: |
      The shop buys 4 * 12 = 48 jars.
      After selling 15, it has 48 - 15 = 33.
    answer: 33
max_completion_length: 200

lora_alpha: 32
learning_rate: 3.0e-4
lr_scheduler_type: constant
max_steps: 20
warm_start: false
validation_rows: 0
