"""The text files of an export: its model card, and a Modelfile for Ollama."""

import re
from pathlib import Path

import yaml

from grpokit.config.groups import LengthKeys, ModelKeys
from grpokit.config.start import first_base
from grpokit.data.prompts import Messages
from grpokit.data.tokens import PromptCodec
from grpokit.evaluation.file import measures
from grpokit.runs.results import Results


def _fenced(text: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}text\n{text}\n{fence}"


def _results(results: Results | None) -> list[str]:
    if not (results and (comparison := results.comparison)):
        return ["These weights have no held-out score from their run, so what they learnt is not known."]
    before, after = results.scores.values()
    old, new = (measures(scores | {"by_column": {}}) for scores in (before, after))
    rows = [f"| {label} | {old[label][0]} | {value} | {ends} |" for label, (value, ends) in new.items() if label in old]
    table = "\n".join(["| on held-out problems | before | after | its 95% interval |", "|---" * 4 + "|", *rows])
    return [f"**{comparison['sentence']}**", table, " ".join(results.explanation)]


def model_card(config: ModelKeys, turns: Messages, results: Results | None, agreement: str) -> str:
    """Write the model card from the run's own `config`. `results` is None for weights that they do not describe."""
    name = first_base(config.model_name)
    is_local = Path(name).exists()  # a folder's place on this machine is nobody's business
    base = Path(name).resolve().name if is_local else name
    header = {"tags": ["grpokit", "trl"], "pipeline_tag": "text-generation"} | (
        {} if is_local or config.recipe_keys.from_scratch else {"base_model": base}
    )
    bits = "a 4" if config.load_in_4bit else "an 8" if config.load_in_8bit else None
    origin = f"It is based on the model below{f', and was trained on {bits}-bit copy of it' if bits else ''}."
    if config.recipe_keys.from_scratch:
        origin = "It started from random weights, with the architecture and the tokenizer of the model below."
    parts = [
        f"---\n{yaml.safe_dump(header)}---",
        "# A model trained with grpokit",
        f"{origin} That model's licence applies.",
        _fenced(base),
        "## Results",
        *_results(results),
        "## Agreement with the trained model",
        agreement,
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
        text = text.removeprefix(codec.tokenizer.bos_token) if codec.start_tokens else text  # Ollama adds that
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
        lines.append(
            f"{'SYSTEM' if turn['role'] == 'system' else 'MESSAGE ' + turn['role']} {_quoted(turn['content'])}"
        )
    lines += [f"PARAMETER stop {_quoted(codec.tokenizer.decode([token]))}" for token in end_tokens]
    settings: dict[str, object] = {"temperature": 0, "repeat_penalty": 1, "num_predict": config.max_completion_length}
    return "\n".join([*lines, *(f"PARAMETER {name} {value}" for name, value in settings.items())]) + "\n"
