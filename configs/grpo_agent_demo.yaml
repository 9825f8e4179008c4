# An agent that was written for OpenAI's API learns to use its calculator, on a CPU. `make demo-agent` runs this.
model_name: HuggingFaceTB/SmolLM2-135M-Instruct
backend: transformers
use_vllm: false
train_data_path: data/train.jsonl
eval_data_path: data/test.jsonl
output_dir: outputs/agent-demo

agent: examples/agents/plain.py:solve  # or agents_sdk.py:solve, or graph.py:solve
max_completion_length: 64

# 4 problems with 8 attempts each, a step.
gradient_accumulation_steps: 4
max_steps: 20
