"""Tiny random models, and small configs to train them with."""

import json
import sys
from functools import cache
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

ROOT = Path(__file__).parents[1]
TRUST = "--trust_remote_code"  # lets a command run the rewards and tools that a stored run names
TWO_RANKS = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SHAPE | {"num_key_value_heads": 2}
WINDOW = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
HYBRID |= {"linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
TOWER = {"hidden_size": 16, "intermediate_size": 16}
# Published with a vision tower: the class, its text model, and the tower's shape.
WRAPPERS = {
    "qwen3_5": ("Qwen3_5Config", "qwen3_5_text", TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}),
    "gemma3_with_vision": (
        "Gemma3Config",
        "gemma3",
        TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 2},
    ),
}
ARCHITECTURES = {
    "llama": ("LlamaConfig", GROUPED),
    "qwen2": ("Qwen2Config", GROUPED),
    "qwen3": ("Qwen3Config", GROUPED | {"head_dim": 16}),
    "mistral": ("MistralConfig", GROUPED | {"sliding_window": 6}),
    "mixtral": ("MixtralConfig", GROUPED | {"num_local_experts": 4}),
    "gemma2": ("Gemma2Config", GROUPED | WINDOW | {"head_dim": 16}),
    "gemma3": ("Gemma3TextConfig", GROUPED | WINDOW | {"head_dim": 16}),
    "phi3": ("Phi3Config", GROUPED),
    "qwen3_moe": (
        "Qwen3MoeConfig",
        GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    ),
    "gpt_oss": ("GptOssConfig", GROUPED | WINDOW | {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_5_text": ("Qwen3_5TextConfig", GROUPED | HYBRID),
    "gpt2": ("GPT2Config", {"n_embd": 64, "n_layer": 2, "n_head": 4}),
    "bloom": ("BloomConfig", {"hidden_size": 64, "n_layer": 2, "n_head": 4}),
}


@cache
def _trained_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=384, special_tokens=["<pad>", "<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train([str(ROOT / "data/train.jsonl")], trainer)
    return tokenizer.to_str()


def make_tokenizer(**options):
    options = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE} | options
    return hf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(_trained_tokenizer()), **options)


def make_model(architecture="llama", **options):
    """Weights large enough for attention to matter, and so many end tokens that completions differ in length."""
    wrapper, architecture, tower = WRAPPERS.get(architecture, (None, architecture, None))
    name, shape = ARCHITECTURES[architecture]
    tokens = {"vocab_size": 384, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = getattr(hf, name)(**shape | tokens | options, initializer_range=0.15)
    torch.manual_seed(0)
    if wrapper:
        config = getattr(hf, wrapper)(text_config=config.to_dict(), vision_config=tower, initializer_range=0.15)
    model = (hf.AutoModelForImageTextToText if wrapper else hf.AutoModelForCausalLM).from_config(config)
    model.generation_config.eos_token_id = [2, *range(100, 130)]
    return model.eval()


def save_model(folder, architecture="llama", **options):
    make_model(architecture, **options).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def settings(model, folder, **overrides):
    """The keys of a run that takes a moment, with a reward that differs within groups.

    It has no validation rows unless a key needs them, because their scores would be a good part of its time.
    """
    validates = overrides.keys() & {"eval_steps", "early_stopping_patience", "load_best_model_at_end"}
    return {
        "validation_rows": None if validates else 0,
        "model_name": model,
        "backend": "transformers",
        "dtype": "float32",
        "train_data_path": str(ROOT / "data/test.jsonl"),
        "output_dir": str(folder / "run"),
        "system_prompt": "Count.",
        "reward_funcs": [f"{ROOT / 'tests/toy_rewards.py'}:checksum"],
        "ignore_checks": ["wrong_answers"],  # toy rewards know nothing of the answer
        "num_generations": 4,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "max_completion_length": 12,
        "learning_rate": 1e-2,
        "warmup_ratio": 0,
        "lora_rank": 4,
        "max_steps": 2,
    } | overrides


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def saved_weights(run):
    (file,) = Path(run, "adapter").glob("*.safetensors")
    return load_file(file)


def assert_same_weights(one, other):
    torch.testing.assert_close(saved_weights(one), saved_weights(other), rtol=0, atol=0)


def rollout_of(text=""):
    from grpokit.rollout.groups import Prompt, Rollout, Sequence, Turn

    return Rollout([Sequence(Prompt([1]), [Turn([5, 2])])], text, cut_off=False)


def colour_keys(folder):
    """The keys of a task that a tiny model never gets right by chance, and learns in a few supervised steps."""
    colours = {"sky": "blue", "grass": "green", "blood": "red"}
    rows = [{"question": f"{n} {thing}", "answer": colour} for n in range(36) for thing, colour in colours.items()]
    return {
        "train_data_path": write_lines(folder / "colours.jsonl", rows),
        "eval_fraction": 0.25,
        "reward_funcs": ["correctness_reward_func"],
        "lora_rank": 16,
        "lora_alpha": 4,  # the rules then take a rate that suits so small a model
        "learning_rate": 1e-4,
        "max_steps": 9,
        "validation_rows": None,
    }
