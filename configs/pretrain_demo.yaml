# A small model from random weights learns the text of the bundled problems, on a CPU.
recipe: pretrain
model_name: HuggingFaceTB/SmolLM2-135M-Instruct  # for its architecture and its tokenizer
from_scratch: true
model_options: {hidden_size: 96, intermediate_size: 256, num_hidden_layers: 2, num_attention_heads: 3}
dtype: float32
train_data_path: data/train.jsonl
eval_data_path: data/test.jsonl
text_column: [question, answer]
output_dir: outputs/pretrain-demo

# 512 tokens a step.
max_seq_length: 128
per_device_train_batch_size: 4
gradient_accumulation_steps: 1
max_steps: 60

learning_rate: 6.0e-3
min_learning_rate: 6.0e-4
