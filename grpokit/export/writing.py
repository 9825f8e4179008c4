"""Write a run's model for other programs, and check what was written."""

import gc
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from grpokit.config.shared_config import SharedConfig
from grpokit.console import note, warn
from grpokit.data.dataset import to_problems
from grpokit.data.problems import Problem
from grpokit.data.splits import read_held_out, read_rows
from grpokit.data.turns import IMAGE, images_of
from grpokit.errors import InputError, RunError
from grpokit.export import llama_cpp
from grpokit.export.descriptions import model_card, modelfile
from grpokit.export.gguf_file import check_convertible, write_gguf
from grpokit.export.merge import is_quantised, load_whole, merged_model
from grpokit.export.template import prompting_tokenizer
from grpokit.export.verification import (
    Agreement,
    Reference,
    answer,
    compare_completions,
    compare_logits,
)
from grpokit.files import explained_writing, share_weights
from grpokit.models.source import read_model_config, read_tokenizer
from grpokit.runs.results import first_samples, read_results, trained_preamble
from grpokit.runs.trained_model import load_sampler, with_weights
from grpokit.storage.folder import RunFolder
from grpokit.tokens.chat_template import PromptCodec
from grpokit.tokens.lengths import fitting
from grpokit.types import Model, Tokenizer


def _problems(config: SharedConfig, run: RunFolder) -> list[Problem]:
    """Return the held-out problems, or those that were trained on where they cannot be read from here."""
    try:
        return read_held_out(config)[0]
    except InputError as error:
        note(f"The check uses training prompts, because: {error}")
    samples = first_samples(run)
    if not samples:
        return to_problems(read_rows(config.train_data_path, config))
    return to_problems({"prompt": row["prompt"], "answer": row["answer"]} for row in samples)


def _without_images(problem: Problem) -> Problem:
    """Drop the images from prompts, because the check runs on text alone."""
    if not images_of(problem["prompt"]):
        return problem
    turns = [{"role": turn["role"], "content": turn["content"].replace(IMAGE, "")} for turn in problem["prompt"]]
    return problem | {"prompt": turns}


def _cause(options: Namespace) -> str:
    """Name the likely cause of a difference between the export and the trained model, or its fix."""
    if options.base:
        return "The adapter was trained on other weights than those of --base."
    if options.format == "merged" and options.dtype == "float32":
        return "The trained model computes in 16 bits on this GPU, and its own rounding may be the cause."
    return "Use a wider --quantization or --dtype."


def _try_gguf(file: Path, reference: Reference, codec: PromptCodec, config: SharedConfig) -> Agreement:
    """Run the GGUF file on the prompts' text, so that llama.cpp's tokenizer is checked too."""
    greedy = {"n_predict": config.max_completion_length, "temperature": 0, "repeat_penalty": 1}
    suppressed = [[token, False] for token in config.suppress_tokens]
    context = max(map(len, reference.prompt_ids)) + config.max_completion_length + 16
    replies = []
    with llama_cpp.serving(file, context) as post:
        for ids in reference.prompt_ids:
            text = codec.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            prompt = post("/tokenize", content=text)["tokens"]
            reply = post("/completion", prompt=prompt, logit_bias=suppressed, return_tokens=True, **greedy)
            replies.append(reply["tokens"])
    texts = list(map(codec.decode, reference.prompt_ids, replies))
    return compare_completions(reference, replies, texts, config)


def _write_quantised(model: Model, tokenizer: Tokenizer, end_tokens: tuple[int, ...], folder: Path, kind: str) -> Path:
    file = folder / f"model-{kind}.gguf"
    write_gguf(model, tokenizer, end_tokens, file, torch.float32 if kind == "f32" else torch.float16)
    if kind.startswith("q"):
        whole = file.rename(folder / "whole.gguf")
        llama_cpp.quantise(whole, file, kind)
        whole.unlink()
    return file


def export(run: RunFolder, weights: str, run_config: SharedConfig, out: Path, options: Namespace) -> None:
    """Export a run as the command's `options` say."""
    config = with_weights(run_config, weights, "RUN")
    is_gguf = options.format == "gguf"
    turns = trained_preamble(run, config) or []
    base_config = read_model_config(config.model_copy(update={"model_name": options.base or config.model_name}))
    if is_quantised(base_config) and (options.base or not base_config.quantization_config.get("load_in_4bit")):
        raise InputError(
            f"{options.base or config.model_name} is quantised, and cannot hold the update. "
            "Name the full-precision model as --base."
        )
    if is_gguf:
        check_convertible(base_config, read_tokenizer(config))
    if not (torch.cuda.is_available() or config.load_in_4bit or config.load_in_8bit):
        config = config.model_copy(update={"dtype": "float32"})  # so that rounding is no part of the difference
    problems = list(map(_without_images, _problems(run_config, run)[: options.problems]))
    sampler = load_sampler(config)
    note(f"Asking the trained model {len(problems):,} problems, to check the export against...")
    problems = fitting(sampler.codec, problems, config, sampler.model.config, "held-out", whole=False)
    reference = answer(sampler, problems, with_logits=not is_gguf)
    codec = sampler.codec
    end_tokens = sampler.sampling.end_tokens
    del sampler  # one model in memory at a time
    gc.collect()

    if run_config.full_finetuning and not (is_gguf or run_config.from_scratch):
        reference.untrained_logits = reference.logits_of(load_whole(run_config.model_name, config))
    tokenizer = prompting_tokenizer(codec, turns, config)
    model = merged_model(options.base, config, end_tokens)
    out.mkdir(parents=True, exist_ok=True)
    with explained_writing(out), TemporaryDirectory(prefix=".partial-", dir=out) as temporary:
        folder = Path(temporary)
        if is_gguf:
            file = _write_quantised(model, tokenizer, end_tokens, folder, options.quantization)
            del model
            (folder / "Modelfile").write_text(modelfile(file.name, turns, config, codec, end_tokens), encoding="utf-8")
            agreement = _try_gguf(file, reference, codec, config)
        else:
            model.to(getattr(torch, options.dtype)).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            share_weights(folder)
            del model
            agreement = compare_logits(reference, load_whole(str(folder), config))
        print(agreement.sentence)
        if agreement.is_another_model and not options.accept_difference:
            raise RunError(
                f"The export is not the model that was trained, so it was not kept. {_cause(options)} "
                "To keep it all the same, pass --accept_difference."
            )
        is_final = not Path(weights).resolve().name.startswith("checkpoint-")
        section = "Agreement with the trained model", agreement.sentence
        card = model_card(run_config, turns, read_results(run) if is_final else None, section)
        (folder / "README.md").write_text(card, encoding="utf-8")
        for path in folder.iterdir():
            path.replace(out / path.name)

    if not agreement.is_close:
        warn(f"The export differs from the trained model. {_cause(options)} Score it before you rely on it.")
    note(f"Wrote {out}.")
