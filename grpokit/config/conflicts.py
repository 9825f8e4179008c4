"""The shared keys that cannot be set together, each with its cause and its fix."""

from grpokit.config.key_groups import SharedKeys
from grpokit.config.recipe_keys import AutoKeys
from grpokit.config.sources_and_rewards import sources_of


def first_conflict(config: SharedKeys) -> str | None:
    """Return the message of the first conflict that the config has, or None."""
    shards_weights = config.sharding in ("fsdp2", "zero3")
    bits = None
    if config.load_in_4bit:
        bits = 4
    elif config.load_in_8bit:
        bits = 8
    conflicts = {
        "max_steps is 0, so nothing would train. Give a positive number, or -1 to use epochs": config.max_steps == 0,
        "eval_data_path and eval_fraction both name held-out data. Remove one": (
            config.eval_data_path and config.eval_fraction
        ),
        f"use_vllm contradicts rollout_engine: {config.rollout_engine}. Remove one": (
            config.rollout_engine != "auto" and config.use_vllm not in (None, config.rollout_engine == "vllm")
        ),
        "load_in_4bit and load_in_8bit are both set. Remove one": config.load_in_4bit and config.load_in_8bit,
        f"full_finetuning cannot train {bits}-bit weights. Remove it or load_in_{bits}bit": (
            config.full_finetuning and bits
        ),
        "use_adalora is a kind of adapter, and full_finetuning has none. Turn one off": (
            config.use_adalora and config.full_finetuning
        ),
        "use_adalora starts a new adapter. Merge the earlier one with grpokit export, and set model_name": (
            config.use_adalora and config.init_adapter
        ),
        "use_adalora ranks directions by their whole gradients, which sharding splits. Set sharding: ddp": (
            config.use_adalora and config.sharding != "ddp"
        ),
        "min_learning_rate is above learning_rate. Lower it": config.min_learning_rate > config.stated_rate,
        "learning_rate: auto is for the GRPO recipe of this release. Give a number": (
            config.learning_rate == "auto" and not isinstance(config, AutoKeys)
        ),
        "full_finetuning has no adapter for init_adapter. Merge it with grpokit export, and set model_name": (
            config.full_finetuning and config.init_adapter
        ),
        f"Unsloth and its vLLM do not take {config.needs_transformers} here. Set backend: transformers": (
            config.backend == "unsloth" and config.needs_transformers
        ),
        f"sharding: {config.sharding} cannot split {bits}-bit weights. Use zero2, or remove load_in_{bits}bit": (
            shards_weights and bits
        ),
        f"optim: {config.optim} cannot work on sharded weights. Use adamw_torch_fused, or sharding: ddp": (
            config.sharding != "ddp" and ("8bit" in config.optim or "paged" in config.optim)
        ),
        "optim: lion cannot work with fsdp2 or offload. Use ZeRO without offload, or adamw_torch_fused": (
            "lion" in config.optim and (config.sharding == "fsdp2" or config.offload)
        ),
        "question_template and question_column both give the question. Remove one": (
            config.question_template and config.question_column
        ),
        "question_template builds questions, and plain text has none. Set text_column": (
            config.question_template and config.data_kind == "text"
        ),
        "choice_answer is for problems with a gold answer, which this recipe does not read. Remove it": (
            config.choice_answer != "auto" and config.data_kind not in ("problems", "prompts")
        ),
        "A run with images cannot be sharded, because not every pass runs the encoder. Set sharding: ddp": (
            config.vision and config.sharding != "ddp"
        ),
        "A reward model would not see the images. Remove reward_model_name, and write a reward": (
            config.vision and config.reward_model_name
        ),
        "offload needs something to offload. Set sharding, such as zero2": config.offload and config.sharding == "ddp",
        "vllm_server_base_url needs rollout_engine: auto or vllm, and no use_vllm: false. Mend those": (
            config.vllm_server_base_url and (config.use_vllm is False or config.rollout_engine in ("native", "hf"))
        ),
        "eval_metric scores replies, and this recipe's rows ask for none. Remove it": (
            config.eval_metric and config.data_kind in ("pairs", "text")
        ),
        "train_data_path has weights, and streamed text cannot take them. Remove them": (
            config.data_kind == "text" and any(source.weight != 1 for source in sources_of(config.train_data_path))
        ),
        "max_train_rows and max_eval_rows cannot sample streamed text. Set max_steps and max_eval_documents": (
            config.data_kind == "text" and (config.max_train_rows or config.max_eval_rows)
        ),
        "max_rows_read is for one source of problems, and no eval_split: shuffle. Set max_train_rows instead": (
            isinstance(config.max_rows_read, int) and not config.can_sample_source
        ),
        "max_eval_rows needs held-out rows. Set eval_data_path or eval_fraction": (
            config.max_eval_rows and not (config.eval_data_path or config.eval_fraction)
        ),
        "eval_steps, early_stopping_patience and load_best_model_at_end need validation rows. Remove validation_rows": (
            config.asks_for_validation and not config.validates
        ),
    }
    return next((message for message, applies in conflicts.items() if applies), None)
