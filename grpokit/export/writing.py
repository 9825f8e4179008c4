"""Write a run's model for other programs, and check what was written."""

import copy
import gc
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from grpokit.config.keys import SharedConfig
from grpokit.console import note, warn
from grpokit.data.dataset import to_problems
from grpokit.data.problems import Problem, read_held_out
from grpokit.data.tokens import PromptCodec
from grpokit.errors import InputError
from grpokit.evaluation.scores import usable_problems
from grpokit.export import llama_cpp
from grpokit.export.agreement import Reference, answer, compare_logits, compare_texts
from grpokit.export.gguf_file import check_convertible, write_gguf
from grpokit.export.merge import chat_template, load_whole, merged_model
from grpokit.export.papers import model_card, modelfile
from grpokit.files import explained_writing
from grpokit.models.source import read_model_config, read_tokenizer
from grpokit.runs.folder import RunFolder, parse_line
from grpokit.runs.trained import load_sampler, with_weights


def _problems(config: SharedConfig, run: RunFolder) -> list[Problem]:
    """The held-out problems, or those in samples.jsonl where they cannot be read from here."""
    try:
        return read_held_out(config)
    except InputError as error:
        if not (run.path / "samples.jsonl").is_file():
            raise
        note(f"The check uses training prompts, because: {error}")
    with (run.path / "samples.jsonl").open("rb") as log:
        rows = {str(row["prompt"]): row for row in filter(None, map(parse_line, islice(log, 10_000)))}
    return to_problems({"prompt": row["prompt"], "answer": row["answer"]} for row in rows.values())


def _sample_gguf(file: Path, reference: Reference, codec: PromptCodec, config: SharedConfig) -> list[str]:
    """From the prompts' text, so that llama.cpp's tokenizer is checked too."""
    settings: dict[str, Any] = {
        "n_predict": config.max_completion_length,
        "temperature": 0,
        "repeat_penalty": 1,
        "return_tokens": True,
    }
    settings |= {"logit_bias": [[token, False] for token in config.suppress_tokens]}
    texts = []
    with llama_cpp.serving(file, max(map(len, reference.prompt_ids)) + config.max_completion_length + 16) as post:
        for ids in reference.prompt_ids:
            prompt = post("/tokenize", content=codec.tokenizer.decode(ids, clean_up_tokenization_spaces=False))[
                "tokens"
            ]
            texts.append(codec.decode(ids, post("/completion", prompt=prompt, **settings)["tokens"]))
    return texts


def export(run: RunFolder, weights: str, run_config: SharedConfig, out: Path, options: Any) -> None:
    """`options` has the command's `format`, `dtype`, `quantization` and `problems`."""
    config, is_gguf = with_weights(run_config, weights, "RUN"), options.format == "gguf"
    if is_gguf:
        check_convertible(read_model_config(config), read_tokenizer(config))
    problems = _problems(run_config, run)[: options.problems]
    sampler = load_sampler(config)
    note(f"Asking the trained model {len(problems):,} problems, to check the export against...")
    reference = answer(sampler, usable_problems(sampler, problems, config), with_logits=not is_gguf)
    codec, end_tokens = sampler.codec, sampler.sampling.end_tokens
    del sampler  # one model in memory at a time
    gc.collect()

    tokenizer = copy.deepcopy(codec.tokenizer)
    tokenizer.chat_template = chat_template(codec, config)
    model = merged_model(config, end_tokens)
    out.mkdir(parents=True, exist_ok=True)
    with explained_writing(out), TemporaryDirectory(prefix=".partial-", dir=out) as temporary:
        folder = Path(temporary)
        if is_gguf:
            file = folder / f"model-{options.quantization}.gguf"
            write_gguf(model, tokenizer, end_tokens, file, torch.float32 if "f32" in file.name else torch.float16)
            del model
            if options.quantization.startswith("q"):
                llama_cpp.quantise(whole := file.rename(folder / "whole.gguf"), file, options.quantization)
                whole.unlink()
            (folder / "Modelfile").write_text(modelfile(file.name, config, codec, end_tokens), encoding="utf-8")
            agreement, is_close = compare_texts(reference, _sample_gguf(file, reference, codec, config), config)
        else:
            model.to(getattr(torch, options.dtype)).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            del model
            agreement, is_close = compare_logits(reference, load_whole(str(folder), config))
        is_final = not Path(weights).resolve().name.startswith("checkpoint-")
        (folder / "README.md").write_text(
            model_card(run_config, run if is_final else None, agreement), encoding="utf-8"
        )
        for path in folder.iterdir():
            path.replace(out / path.name)

    print(agreement)
    if not is_close:
        cause = "Use a wider --quantization or --dtype."
        if config.load_in_4bit:
            cause = "The adapter was trained on a 4-bit base, and is merged into the full one."
        warn(f"The export differs from the trained model. {cause} Score it before you rely on it.")
    note(f"Wrote {out}.")
