"""Supervised training of a tiny random LLaVA."""

import json

import pytest
import torch
import transformers as hf
from PIL import Image

from grpokit import InputError
from grpokit.cli.main import main
from tests.recipes.keys import run, write_rows
from tests.tiny import make_model, make_tokenizer, read_lines, saved_weights

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}{{ part.text or '<image>' }}{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
COLOURS = ("red", "blue")


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    folder, tokenizer = (
        tmp_path_factory.mktemp("llava"),
        make_tokenizer(extra_special_tokens={"image_token": "<image>"}),
    )
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision, text = hf.CLIPVisionConfig(**shape, image_size=16, patch_size=8), make_model(vocab_size=385).config
    config = hf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=384, vision_feature_layer=-1)
    hf.LlavaForConditionalGeneration(config).save_pretrained(folder)
    pixels = hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    options = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    hf.LlavaProcessor(pixels, tokenizer, chat_template=TEMPLATE, **options).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def vision_keys(keys, llava, tmp_path):
    for colour in COLOURS:
        Image.new("RGB", (20, 24), colour).save(tmp_path / f"{colour}.png")
    data = write_rows(
        tmp_path / "rows.jsonl", [{"instruction": "Colour?", "output": c, "image": f"{c}.png"} for c in COLOURS]
    )
    plain = {"model_name": llava, "train_data_path": data, "vision": True, "system_prompt": None, "token_weights": {}}
    return lambda **overrides: keys("sft", **plain | overrides)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("frozen", ["vision_tower", "language_model"])
def test_the_frozen_part_stays_and_the_rest_learns(vision_keys, llava, frozen, full):
    freezing = {"freeze_vision": frozen == "vision_tower", "freeze_language": frozen == "language_model"}
    weights = saved_weights(run(vision_keys(**freezing, full_finetuning=full)))
    start = hf.AutoModelForImageTextToText.from_pretrained(llava).state_dict()
    changed = [name for name, value in weights.items() if "lora_A" not in name and (value - start.get(name, 0)).any()]
    parts = {"vision_tower", "multi_modal_projector", "language_model"}
    assert {part for part in parts if any(part in name for name in changed)} == parts - {frozen}
    assert not full or weights.keys() == start.keys()


def test_the_loss_is_the_models_own_on_the_reply_and_the_run_exports(vision_keys, llava, tmp_path, capsys):
    config = vision_keys(max_steps=1)
    folder = run(config | {"eval_data_path": config["train_data_path"], "ignore_checks": "overlap"})
    model, processor = hf.AutoModelForImageTextToText.from_pretrained(llava), hf.AutoProcessor.from_pretrained(llava)
    terms = []
    for colour in COLOURS:
        inputs = processor(
            Image.open(tmp_path / f"{colour}.png"),
            f"user: <image>Colour?</s>assistant: {colour}</s>",
            return_tensors="pt",
        )
        count = len(processor.tokenizer(f" {colour}</s>")["input_ids"])
        logits, labels = model(**inputs).logits[0, -count - 1 : -1], inputs["input_ids"][0, -count:]
        terms.append(torch.nn.functional.cross_entropy(logits, labels, reduction="none"))
    expected = torch.cat(terms).mean()
    assert read_lines(folder / "metrics.jsonl")[0]["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert json.loads((folder / "eval_before.json").read_text())["perplexity"] == pytest.approx(
        expected.exp().item(), rel=1e-4
    )
    main(["export", str(folder), "--out", str(tmp_path / "merged")])
    assert "at 100.0% of" in capsys.readouterr().out
    assert hf.AutoProcessor.from_pretrained(tmp_path / "merged").chat_template == TEMPLATE


def test_faults_are_named(vision_keys, tiny_model, tmp_path):
    with pytest.raises(InputError, match="takes no images"):
        run(vision_keys(model_name=tiny_model))
    (tmp_path / "red.png").write_text("not a picture")
    with pytest.raises(InputError, match=r"red\.png cannot be read"):
        run(vision_keys())
    (tmp_path / "red.png").unlink()
    with pytest.raises(InputError, match=r"line 1: the image red\.png is not a file"):
        run(vision_keys())
