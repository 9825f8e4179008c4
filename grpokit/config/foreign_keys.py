"""Keys from open-r1's recipes, TRL's scripts and Unsloth's notebooks, and what takes the place of each."""

_OURS = {
    "model_name": "model_name_or_path model model_id base_model",
    "train_data_path": "dataset_name dataset dataset_path train_dataset train_file dataset_mixture datasets",
    "eval_data_path": "eval_dataset validation_file do_eval",
    "eval_steps": "eval_strategy evaluation_strategy",
    "question_column": "dataset_prompt_column prompt_column",
    "answer_column": "solution_column",
    "text_column": "dataset_text_field",
    "dtype": "torch_dtype bf16 fp16",
    "lora_rank": "lora_r r max_lora_rank",
    "lora_target_modules": "target_modules",
    "full_finetuning": "use_peft",
    "load_in_4bit": "bnb_4bit_quant_type use_bnb_nested_quant",
    "gradient_checkpointing": "use_gradient_checkpointing",
    "use_vllm": "fast_inference",
    "gpu_memory_utilization": "vllm_gpu_memory_utilization",
    "vllm_server_base_url": "vllm_mode vllm_server_host vllm_server_port vllm_device",
    "max_seq_length": "max_length truncation_mode vllm_max_model_length vllm_max_model_len",
    "max_completion_length": "max_new_tokens max_tokens",
    "temperature, top_k, top_p and min_p": "vllm_sampling_params",
    "seed": "random_state",
    "warmup_ratio": "warmup_steps",
    "min_learning_rate": "min_lr min_lr_rate",
    "overwrite": "overwrite_output_dir",
    "save_steps": "save_strategy",
    "logging_steps": "logging_strategy",
    "verbose": "log_level",
    "sharding": "deepspeed fsdp",
    "assistant_only_loss": "completion_only_loss",
    "packing": "padding_free packing_strategy",
    "rollout_engine": "cache_implementation use_transformers_continuous_batching use_transformers_paged",
    "environment": "environment_factory",
    "max_turns": "max_tool_calling_iterations",
    "reward_options": "repetition_n_grams repetition_max_penalty soft_punish_cache",
}
_ADVICE = {
    "Put it under trl_options.": """lr_scheduler_kwargs gradient_checkpointing_kwargs log_completions logging_first_step
        num_completions_to_print run_name generation_batch_size steps_per_generation generation_kwargs adam_epsilon
        repetition_penalty chat_template_kwargs sync_ref_model ref_model_sync_steps ref_model_mixup_alpha
        top_entropy_quantile shuffle_dataset vllm_tensor_parallel_size""",
    "Remove it, and upload the adapter with `hf upload`.": "push_to_hub hub_model_id hub_strategy hub_private_repo",
    "Remove it, and download that model to a folder, with its template.": "model_revision chat_template",
    "Remove it: grpokit chooses that itself.": """attn_implementation use_liger_kernel per_device_eval_batch_size
        remove_unused_columns lora_task_type dataset_num_proc resume_from_checkpoint""",
}
HINTS = {name: f"Use {ours}." for ours, names in _OURS.items() for name in names.split()}
HINTS |= {name: advice for advice, names in _ADVICE.items() for name in names.split()}
