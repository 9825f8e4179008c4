# SmolVLM learns, on a CPU, which trays of parts pass an inspection. `make demo-images` draws them, and runs this.
model_name: HuggingFaceTB/SmolVLM-256M-Instruct
backend: transformers
use_vllm: false
train_data_path: outputs/images-data/train.jsonl
eval_data_path: outputs/images-data/test.jsonl
output_dir: outputs/images-demo

# A picture is one tile of 256 pixels, and takes 16 tokens. By default it would take over a thousand.
processor_options: {do_image_splitting: false, max_image_size: {longest_edge: 256}, image_seq_len: 16}
system_prompt: null
labels: []
reward_funcs: [examples/images/reward.py:says_it]
max_completion_length: 8
warm_start: false  # so that all of the gain is GRPO's

# 4 pictures with 8 completions each, a step.
gradient_accumulation_steps: 4
max_steps: 50
