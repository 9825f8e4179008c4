# SmolVLM learns, on a CPU, which of two shapes wins a race. `make demo-images` draws the pictures, and runs this.
model_name: HuggingFaceTB/SmolVLM-256M-Instruct
backend: transformers
use_vllm: false
train_data_path: outputs/images-data/train.jsonl
eval_data_path: outputs/images-data/test.jsonl
output_dir: outputs/images-demo

processor_options: {do_image_splitting: false}  # a picture then takes 64 tokens, and not over a thousand
system_prompt: null
labels: []
reward_funcs: [examples/images/reward.py:says_it]
max_completion_length: 8
warm_start: false  # so that all of the gain is GRPO's

# 4 pictures with 8 completions each, a step.
gradient_accumulation_steps: 4
max_steps: 30
