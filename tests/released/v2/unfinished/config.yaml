config_version: 2
recipe: grpo
seed: 3407
verbose: false
trl_options: {}
model_name: model
init_adapter: null
backend: transformers
dtype: float32
load_in_4bit: false
load_in_8bit: false
full_finetuning: false
lora_rank: 4
lora_alpha: 16
lora_dropout: 0.0
lora_target_modules:
- q_proj
- k_proj
- v_proj
- o_proj
- gate_proj
- up_proj
- down_proj
use_adalora: false
gradient_checkpointing: null
trust_remote_code: false
max_prompt_length: 1600
max_completion_length: 12
max_seq_length: 1612
system_prompt: 'Respond in the following format:

  <reasoning>

  ...

  </reasoning>

  <answer>

  ...

  </answer>'
examples: []
keep_prompts: false
reasoning_tag: reasoning
answer_tag: answer
train_data_path: rows.jsonl
eval_data_path: null
eval_fraction: 0.2
eval_split: hash
encoding: null
question_column: null
question_template: null
answer_column: null
choice_answer: auto
answer_lists: auto
ignore_fields: []
decimal_mark: null
skip_bad_rows: false
dataset_config: null
dataset_train_split: train
dataset_test_split: test
eval_metric: reward.py:checksum
eval_columns: null
reward_timeout: 1800.0
eval_samples: 0
rollout_engine: auto
use_vllm: null
vllm_server_base_url: null
gpu_memory_utilization: 0.5
temperature: 1.0
top_k: 0
top_p: 1.0
min_p: 0.0
suppress_tokens: []
learning_rate: 0.01
min_learning_rate: 0.0
lr_scheduler_type: cosine
warmup_ratio: 0.0
optim: adamw_torch_fused
adam_beta1: null
adam_beta2: 0.99
weight_decay: 0.0
max_grad_norm: 1.0
per_device_train_batch_size: 4
gradient_accumulation_steps: 2
max_tokens_per_pass: null
num_train_epochs: 1.0
max_steps: 4
sharding: ddp
offload: false
output_dir: unfinished
save_path: null
overwrite: false
ignore_checks:
- wrong_answers
- short_completions
accept_changed_rewards: false
logging_steps: 1
save_steps: 1
save_total_limit: 1
eval_steps: null
early_stopping_patience: null
load_best_model_at_end: false
stop_on_alarm: false
report_to: []
vision: null
processor_options: {}
freeze_vision: true
freeze_language: false
tools: []
environment: null
agent: null
max_agents: 32
max_turns: null
tool_timeout: 60.0
max_tool_result_length: 2000
reward_funcs:
- reward.py:checksum
- xmlcount_reward_func
reward_weights: null
reward_options:
  checksum:
    api_key: ${API_KEY}
num_generations: 4
num_iterations: 2
dynamic_sampling: false
dynamic_sampling_rounds: 3
skip_prompts: false
skip_prompts_exploration: 0.5
max_staleness: 0
warm_start: auto
labels: []
auto_length: false
auto_steps: false
collapse_returns: 3
scale_rewards: group
loss_type: dapo
beta: 0.1
epsilon: 0.2
epsilon_high: 0.2
delta: null
importance_sampling_level: token
mask_truncated_completions: false
