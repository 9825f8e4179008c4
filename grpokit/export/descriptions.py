"""The text files of a saved model: its model card, and a Modelfile for Ollama."""

import re
from pathlib import Path

import yaml

from grpokit.config.earlier_runs import first_base
from grpokit.config.key_groups import LengthKeys, ModelKeys
from grpokit.config.shared_config import SharedConfig
from grpokit.data.prompts import Messages
from grpokit.evaluation.score_file import measures
from grpokit.runs.results import Results
from grpokit.tokens.chat_template import PromptCodec


def _fenced(text: str, language: str = "text") -> str:
    longest_run = max(map(len, re.findall("`*", text)))
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}{language}\n{text}\n{fence}"


def _results(results: Results | None) -> list[str]:
    if not (results and results.comparison):
        return ["These weights have no held-out score from their run, so what they learnt is not known."]
    before, after = results.scores.values()
    old = measures(before | {"by_column": {}})
    new = measures(after | {"by_column": {}})
    rows = [f"| {label} | {old[label][0]} | {value} | {ends} |" for label, (value, ends) in new.items() if label in old]
    table = "\n".join(["| on held-out problems | before | after | its 95% interval |", "|---" * 4 + "|", *rows])
    return [f"**{results.comparison['sentence']}**", table, " ".join(results.explanation)]


def usage(config: SharedConfig, is_adapter: bool) -> str:
    """Return the section of a model card that shows how to ask the model from plain PEFT or transformers."""
    if config.data_kind == "text" or config.vision:
        return f"Load this folder with {'PEFT, on the model above' if is_adapter else 'transformers'}."
    loader = "AutoPeftModelForCausalLM" if is_adapter else "AutoModelForCausalLM"
    code = f"""from {"peft" if is_adapter else "transformers"} import {loader}
from transformers import AutoTokenizer

model, tokenizer = {loader}.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
chat = [{{"role": "user", "content": question}}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
greedy = {{"do_sample": False, "repetition_penalty": 1.0}}
output = model.generate(**inputs, **greedy, max_new_tokens={config.max_completion_length})
reply = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)"""
    parts = ["Set `folder` to this folder, and `question` to your text.", _fenced(code, "python")]
    if config.label_names:
        parts.append("The scores above hold each reply to the labels that exist, as grpokit does. This code does not.")
    return "\n\n".join(parts)


def model_card(
    config: ModelKeys, turns: Messages, results: Results | None, section: tuple[str, str], is_adapter: bool = False
) -> str:
    """Write the model card from the run's own `config`. `results` is None where the run did not score these weights.

    `section` is a further title, and its text.
    """
    name = first_base(config.model_name)
    is_local = Path(name).exists()  # the card gives only a local folder's name, because its path is private
    base = Path(name).resolve().name if is_local else name
    header: dict[str, object] = {"tags": ["grpokit", "trl"], "pipeline_tag": "text-generation"}
    if not (is_local or config.from_scratch):
        header["base_model"] = base
    if is_adapter:
        header["library_name"] = "peft"
    origin = "It is based on the model below."
    if config.load_in_4bit or config.load_in_8bit:
        bits = "a 4" if config.load_in_4bit else "an 8"
        origin = f"It is based on the model below, and was trained on {bits}-bit copy of it."
    if config.from_scratch:
        origin = "It started from random weights, with the architecture and the tokenizer of the model below."
    parts = [
        f"---\n{yaml.safe_dump(header)}---",
        "# A model trained with grpokit",
        f"{origin} That model's licence applies.",
        _fenced(base),
        "## Results",
        *_results(results),
        f"## {section[0]}",
        section[1],
    ]
    if turns:
        shown = _fenced("\n\n".join(f"[{turn['role']}]\n{turn['content']}" for turn in turns))
        parts += ["## Prompt", "The chat template puts this ahead of a conversation that has no system turn.", shown]
    return "\n\n".join(parts) + "\n"


def _quoted(text: str) -> str:
    """Quote a text for a Modelfile. That has no escapes, so a run of quotes that would end the text is broken up."""
    return '"""' + re.sub(r'"(?="|$)', '" ', text) + '"""'


def _go_template(codec: PromptCodec) -> str:
    """Return the chat template in Go's syntax, put together from what it writes between the turns."""

    def between(*roles: str) -> list[str]:
        text = codec.render([{"role": role, "content": "\ue000"} for role in roles])
        if codec.start_tokens:
            text = text.removeprefix(codec.tokenizer.bos_token)  # Ollama adds that
        return text.replace("{{", '{{"{{"}}').split("\ue000")

    start, after_system, before_reply, after_reply, after_question = between("system", "user", "assistant", "user")
    return (
        f"{{{{ if .System }}}}{start}{{{{ .System }}}}{after_system}{{{{ else }}}}{between('user')[0]}{{{{ end }}}}"
        f'{{{{ range .Messages }}}}{{{{ if eq .Role "user" }}}}{{{{ .Content }}}}'
        f'{{{{ else if eq .Role "assistant" }}}}{before_reply}{{{{ .Content }}}}{after_reply}{{{{ end }}}}{{{{ end }}}}'
        f"{after_question}"
    )


def modelfile(
    file_name: str, turns: Messages, config: LengthKeys, codec: PromptCodec, end_tokens: tuple[int, ...]
) -> str:
    template = "{{ .Prompt }}" if config.data_kind == "text" else _go_template(codec)
    lines = [f"FROM ./{file_name}", f"TEMPLATE {_quoted(template)}"]
    for turn in turns:
        instruction = "SYSTEM" if turn["role"] == "system" else f"MESSAGE {turn['role']}"
        lines.append(f"{instruction} {_quoted(turn['content'])}")
    lines += [f"PARAMETER stop {_quoted(codec.tokenizer.decode([token]))}" for token in end_tokens]
    settings: dict[str, object] = {"temperature": 0, "repeat_penalty": 1, "num_predict": config.max_completion_length}
    lines += [f"PARAMETER {name} {value}" for name, value in settings.items()]
    return "\n".join(lines) + "\n"
