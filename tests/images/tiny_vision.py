"""Tiny random models that take images, and some pictures to show them."""

import numpy as np
import torch
import transformers as hf
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from grpokit.upstream.processors import VideoSettings, processors_without_torchvision
from tests.tiny import GROUPED, TOWER, WINDOW, make_tokenizer, write_lines

FAMILIES = ("smolvlm", "qwen2_5_vl", "gemma3")
TEXT = GROUPED | {"vocab_size": 400, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.15}
SIGLIP = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 4}
QWEN_TOWER = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "patch_size": 4}


def _template(mark):
    return (
        "<s>{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
        f"{{{{ '{mark}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )


def _smolvlm():
    tokenizer = make_tokenizer(extra_special_tokens=["<image>", "<global-img>"])
    pixels = Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 32})
    processor = hf.Idefics3Processor(pixels, tokenizer, image_seq_len=16, chat_template=_template("<image>"))
    shape = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": SIGLIP, "scale_factor": 2}
    return processor, hf.Idefics3Config(**shape, image_token_id=processor.image_token_id, pad_token_id=0)


def _qwen(version):
    marks = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
    tokenizer = make_tokenizer(extra_special_tokens=marks)
    pixels = hf.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=4096)
    video = hf.Qwen2VLVideoProcessor() if hf.utils.is_torchvision_available() else VideoSettings({})
    with processors_without_torchvision():
        processor = getattr(hf, f"{version}Processor")(pixels, tokenizer, video, _template("".join(marks[:3])))
    names = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
    text = TEXT | {
        "head_dim": 16,
        "rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100},
    }
    own = (
        {"deepstack_visual_indexes": [0]} if version == "Qwen3VL" else {"window_size": 16, "fullatt_block_indexes": []}
    )
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids(marks), strict=True))
    return processor, getattr(hf, f"{version}Config")(text_config=text, vision_config=QWEN_TOWER | own, **ids)


def _gemma3():
    marks = {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>"}
    tokenizer, pixels = make_tokenizer(extra_special_tokens=marks), hf.Gemma3ImageProcessorPil(size=32)
    processor = hf.Gemma3Processor(pixels, tokenizer, _template(marks["boi_token"]), image_seq_length=16)
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(text) for name, text in marks.items()}
    text = TEXT | WINDOW | {"head_dim": 16}
    return processor, hf.Gemma3Config(text_config=text, vision_config=SIGLIP, mm_tokens_per_image=16, **ids)


def make_vision_model(family):
    makers = {"qwen2_5_vl": lambda: _qwen("Qwen2_5_VL"), "qwen3_vl": lambda: _qwen("Qwen3VL")}
    processor, config = (makers | {"smolvlm": _smolvlm, "gemma3": _gemma3})[family]()
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config)
    for name, value in model.named_parameters():  # so that the picture matters; Gemma's projection starts at zero
        if value.ndim > 1 and not any(part in name for part in ("language_model", "text_model", "lm_head")):
            torch.nn.init.normal_(value, std=0.2)
    model.generation_config.eos_token_id = [2, *range(100, 130)]
    return model.eval(), processor


def save_vision_model(folder, family):
    for part in make_vision_model(family):
        part.save_pretrained(folder)
    return str(folder)


def picture(seed):
    """Its size depends on the seed, so Qwen-VL's pictures differ in their tokens."""
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(16 + 8 * (seed % 3), 40, 3), dtype="uint8"))


def write_pictured(folder, count=8):
    """Write rows that all ask the same: some about one picture, some about two, and some about none."""
    rows = []
    for n in range(count):
        names = [f"{n}.png", f"{n + 100}.png"][: (1, 1, 2, 0)[n % 4]]
        for name in names:
            picture(int(name[:-4])).save(folder / name)
        rows.append({"question": "What is it?" if names else f"Add {n}.", "answer": n, "images": names})
    return write_lines(folder / "rows.jsonl", rows)
