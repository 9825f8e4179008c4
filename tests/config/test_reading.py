import contextlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from conf_train import Config, load_config
from grpokit import InputError, read_command_line
from grpokit.config.foreign_keys import HINTS
from grpokit.config.reading import recipe_classes
from grpokit.config.yaml_file import parse_yaml

ROOT = Path(__file__).parents[2]
REQUIRED = "model_name: m\ntrain_data_path: d.jsonl\n"


@pytest.fixture
def load(tmp_path):
    def load_text(text, *flags, encoding="utf-8"):
        (tmp_path / "c.yaml").write_text(REQUIRED + text, encoding=encoding)
        return read_command_line(Config, ["--config", str(tmp_path / "c.yaml"), *flags])

    return load_text


def test_yaml_means_what_the_user_meant(load):
    config = load(
        "learning_rate: 5e-6\nreport_to: no\nload_in_4bit: yes\noutput_dir: 2026-01-02\ndtype: None\nseed: 010\n"
        "scale_rewards: no\nexamples: [{question: q, reasoning: r, answer: no}]\ntrl_options: {adam_epsilon: 1e-6}\n"
    )
    assert (config.learning_rate, config.report_to, config.load_in_4bit) == (5e-6, [], True)
    assert (config.output_dir, config.dtype, config.seed, config.scale_rewards) == ("2026-01-02", "auto", 10, "none")
    assert (config.examples[0].answer, config.trl_options) == ("no", {"adam_epsilon": 1e-6})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_any_usual_encoding(load, encoding):
    assert load("system_prompt: Réponds.\r\n", encoding=encoding).system_prompt == "Réponds."


def test_a_choice_in_capitals_after_a_no_break_space(load):
    assert load("loss_type:\xa0GRPO\n```").loss_type == "grpo"


def test_overrides(load):
    flags = "--max-steps=3 --overwrite --reward_funcs a,b --reward_weights [1,-2] --eval_data_path null --beta 1e-2"
    config = load(
        "max_steps: 9\neval_data_path: e",
        *flags.split(),
        "--reward_options",
        "{a: {n: 2}}",
        "--system_prompt",
        "[a]: b",
    )
    assert (config.max_steps, config.overwrite, config.eval_data_path, config.beta) == (3, True, None, 0.01)
    assert (config.reward_funcs, config.reward_weights) == (["a", "b"], [1, -2])
    assert (config.reward_options, config.system_prompt) == ({"a": {"n": 2}}, "[a]: b")


def test_with_no_arguments_it_reads_the_command_line(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["x", "--model_name", "m", "--train_data_path", "d", "--seed", "1"])
    assert load_config() == load_config(model_name="m", train_data_path=Path("d"), seed=1)


def test_keys_that_follow_from_others(load):
    assert load("output_dir: o").save_path == "o/adapter"
    assert load("max_seq_length: 1000\nmax_completion_length: 200").max_prompt_length == 800
    assert load("max_completion_length: 2000").max_seq_length == 2512
    assert (load("epsilon: 0.1").epsilon_high, load("loss_type: cispo").epsilon_high) == (0.1, 5)
    assert load("reasoning_tag: think\nanswer_tag: boxed").system_prompt.endswith("</think>\n\\boxed{...}")
    lifted = load("trl_options: {num_iterations: 2, generation_kwargs: {suppress_tokens: [7]}}")
    assert (lifted.num_iterations, lifted.suppress_tokens, lifted.trl_options) == (2, [7], {})


@given(st.integers(1, 16), st.integers(1, 16), st.integers(2, 16))
def test_accumulation_rises_to_the_next_value_that_works(batch, accumulation, group):
    config = Config(
        model_name="m", train_data_path="d", per_device_train_batch_size=batch, gradient_accumulation_steps=accumulation
    )
    expected = next(steps for steps in range(accumulation, 99) if batch * steps % group == 0)
    assert config.with_whole_groups(group).gradient_accumulation_steps == expected


BOMB = "a0: &a0 [x, x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learning_rat: 1", r"c.yaml, line 3: unknown key learning_rat. Did you mean learning_rate\?"),
        ("\nlora_rank: many", "line 4: lora_rank cannot be 'many'"),
        ("learning_rate: .nan", "learning_rate cannot be"),
        ("loss_type: ppo", "should be 'dapo', 'grpo'"),
        ("seed: 1\nseed: 2", "line 4: seed is set twice"),
        ("examples:\n\t- x", "line 4: .* not tabs"),
        ("examples: [{question: q}]", "examples.0.answer is required"),
        ("reward_weights: [1]", "1 values for 5 rewards"),
        ("max_seq_length: 300\nmax_prompt_length: 200", "Raise max_seq_length to 456"),
        ("use_vllm: true\nrollout_engine: hf", "use_vllm contradicts"),
        ("beta: 1\ntrl_options: {beta: 2}", "set both"),
        ("trl_options: {generation_kwargs: 3}", "generation_kwargs"),
        ("trl_options: {x: !!python/object/apply:os.getcwd []}", "could not determine a constructor"),
        ("recipe: sft\nbeta: 0.1", "line 4: beta is a key of grpo and dpo, not of sft"),
        ("cliprange: 0.1", "cliprange is a key of ppo, not of grpo"),
        ("recipe: sfft", r"line 3: there is no recipe sfft. Did you mean sft\?"),
        ("recipe: distill", "teacher_model_name is required"),
        ("load_in_8bit: true\nfull_finetuning: true", "cannot train 8-bit weights"),
        ("use_adalora: true\nsharding: zero2", "Set sharding: ddp"),
        ("use_adalora: true\nbackend: unsloth", "do not take use_adalora"),
        ("learning_rate: 0.1\nmin_learning_rate: 1", "above learning_rate"),
        ("recipe: dpo\nloss_type: ipo\nlabel_smoothing: 0.1", "would do nothing for ipo"),
        ("recipe: pretrain\nmodel_options: {hidden_size: 8}", "Set from_scratch"),
        ("config_version: 4", "config_version cannot be"),
        pytest.param(BOMB, "more than 20,000 values", id="alias bomb"),
        ("examples: &a [*a]", "levels of nesting"),
        pytest.param("examples: " + "[" * 9000, "levels of nesting", id="deep"),
        pytest.param("#" * 300_000, "larger than the limit", id="large"),
    ],
)
def test_a_bad_config_is_explained(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


@given(st.text(" \n\t-:[]{}&*!|>'\"#?,a1<", max_size=30))
def test_any_text_parses_or_is_refused_clearly(text):
    with contextlib.suppress(InputError):
        assert all(isinstance(key, str) for key in parse_yaml(text, "c.yaml", ["a"]))


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_the_ready_configs_load_with_whole_groups(path):
    config = load_config(path)
    assert config.with_whole_groups(config.group_size) is config
    assert path.stem.startswith(config.recipe) or path.stem == "demo"
    is_short = path.stem.endswith(("demo", "cpu"))
    assert (
        is_short or config.full_finetuning or 1e-5 <= config.learning_rate <= (2e-4 if config.recipe == "sft" else 1e-4)
    )


def test_every_key_is_explained():
    assert all(field.description for cls in recipe_classes(Config).values() for field in cls.model_fields.values())


def test_the_recipe_chooses_the_class_and_its_defaults(load):
    assert (type(load("recipe: SFT")).__name__, load("recipe: sft").learning_rate) == ("SftConfig", 2e-4)
    assert load("", "--recipe", "ppo", "--normalize_rewards").normalize_rewards
    assert load("recipe: ppo\nreward_model_name: r").reward_funcs == []


def test_help_lists_the_keys_of_the_recipe_that_is_named(capsys):
    with pytest.raises(SystemExit):
        read_command_line(Config, ["--config", str(ROOT / "configs/ppo_demo.yaml"), "--help"])
    shown = capsys.readouterr().out
    assert ("--cliprange" in shown, "--dynamic_sampling" in shown) == (True, False)


def test_imports_help_and_config_errors_load_no_torch():
    code = (
        "import contextlib, sys, conf_train, rewards, grpokit, train_grpo, grpokit.cli.main as cli\n"
        "import train_sft, train_rejection, train_dpo, train_ppo, train_distill, train_pretrain\n"
        "for words in (['train', '--help'], ['train', '--bad', '1'], ['check', '--help'], ['check', '--x']):\n"
        "    with contextlib.suppress(SystemExit): cli.main(words)\n"
        "assert not {'torch', 'transformers', 'datasets', 'sympy'} & set(sys.modules)"
    )
    assert (
        "--lora_rank"
        in subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, capture_output=True, text=True).stdout
    )


def test_every_unknown_key_is_reported_with_our_name_for_it(load):
    with pytest.raises(InputError) as refusal:
        load("dataset_name: a\nlora_r: 8\nlearning_rat: 1\nlog_completions: true\n")
    hints = ["Use train_data_path", "Use lora_rank", "learning_rate", "under trl_options"]
    for number, (line, hint) in enumerate(zip(str(refusal.value).splitlines(), hints, strict=True), 3):
        assert f"line {number}" in line
        assert hint in line


def test_hints_name_keys_and_options_that_exist():
    from trl import GRPOConfig

    keys = {key for cls in recipe_classes(Config).values() for key in cls.model_fields}
    assert not HINTS.keys() & keys
    for name, hint in HINTS.items():
        assert not hint.startswith("Use") or set(re.findall(r"\w+", hint)) - {"Use", "and"} <= keys
        assert "trl_options" not in hint or name in GRPOConfig.__dataclass_fields__


def test_the_help_shows_twenty_common_keys_first_and_every_key_once(capsys):
    with pytest.raises(SystemExit):
        read_command_line(Config, ["--help"])
    parts = capsys.readouterr().out.partition("common keys")[2].split("other keys:")
    common, others = ([line.split()[0][2:] for line in part.splitlines() if line.startswith("  --")] for part in parts)
    assert (common[:2], len(common)) == (["model_name", "train_data_path"], 20)
    assert sorted(common + others) == sorted(Config.model_fields)
