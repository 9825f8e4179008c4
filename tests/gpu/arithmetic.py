"""Our engine and our packed pass against the model's plain forward pass, in bfloat16. It needs no config and no TRL."""

import json
import random
import sys
import time

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from grpokit.engines.generate import GenerateEngine
from grpokit.engines.interface import Sampling
from grpokit.engines.native import NativeEngine
from grpokit.forward.chunked_head import ChunkedLogProbs
from grpokit.forward.logprobs import label_logits, pad, token_logprobs
from grpokit.forward.packing import PackedRow, layout_attention
from grpokit.forward.tree_attention import BlockAttention, FlashAttention
from grpokit.tokens.token_ids import IGNORED
from grpokit.upstream.workarounds import supply_logprob_function

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TOKENS = 200 if DEVICE.type == "cuda" else 24
RANDOM = random.Random(0)
PROMPTS = [ids for length in (90, 120) for ids in [RANDOM.choices(range(3, 259), k=length)] * 8]


def load(folder, dtype=torch.bfloat16):
    model = AutoModelForCausalLM.from_pretrained(f"{folder}/real", dtype=dtype)
    torch.manual_seed(0)
    lora = LoraConfig(r=16, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(model, lora).to(DEVICE).eval()


def plain_logprobs(model, prompt, ids):
    logits = model(input_ids=torch.tensor([prompt + ids], device=DEVICE)).logits[0, len(prompt) - 1 : -1]
    return logits.float().log_softmax(-1)[range(len(ids)), ids]


@torch.no_grad()
def engines(folder):
    model, found = load(folder), []
    for engine in (NativeEngine(model, static=True), GenerateEngine(model, 0)):
        engine.generate(PROMPTS, Sampling(20, ()))  # kernels are loaded on first use
        started = time.perf_counter()
        completions = engine.generate(PROMPTS, Sampling(TOKENS, ()))  # its lists wait for the device
        speed = len(PROMPTS) * TOKENS / (time.perf_counter() - started)
        pairs = zip(PROMPTS, completions, strict=True)
        gaps = [plain_logprobs(model, ids, done.token_ids).cpu() - torch.tensor(done.logprobs) for ids, done in pairs]
        gap = torch.cat(gaps).abs().mean()
        assert gap < 0.05, f"{engine.name} differs from the plain forward pass by {gap:.2g} a token"
        found.append(f"{engine.name}: gap {gap:.2g}, {speed:,.0f} tokens a second")
    return "; ".join(found)


def gradient(folder, fused=False):
    """Rounding alone moves a gradient in bfloat16. So ours may be twice as far from float32's as the plain one is."""
    completions = [RANDOM.choices(range(3, 259), k=RANDOM.randint(1, TOKENS // 4)) for _ in PROMPTS]
    pairs = list(zip(PROMPTS, completions, strict=True))

    def gradient_of(model, logprobs):
        weights = torch.linspace(-1, 1, len(logprobs), device=DEVICE)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return torch.cat([each.flatten() for each in torch.autograd.grad(weights @ logprobs, trained)])

    def plain(model):
        return gradient_of(model, torch.cat([plain_logprobs(model, *pair) for pair in pairs]))

    exact, model = plain(load(folder, torch.float32)), load(folder)
    batch = {
        "input_ids": pad([prompt + ids for prompt, ids in pairs], 0, DEVICE),
        "attention_mask": pad([[1] * len(prompt + ids) for prompt, ids in pairs], 0, DEVICE),
        "labels": pad([[IGNORED] * len(prompt) + ids for prompt, ids in pairs], IGNORED, DEVICE),
    }
    with layout_attention(model):
        if fused:
            from trl.trainer.utils import add_fused_lm_head

            supply_logprob_function(DEVICE, ChunkedLogProbs)
            add_fused_lm_head(model.get_base_model())
            logprobs = token_logprobs(model, True, **batch).log_probs[batch["labels"][:, 1:] != IGNORED]
        else:
            logits, labels = label_logits(model, True, **batch)
            logprobs = -torch.nn.functional.cross_entropy(logits.float(), labels, reduction="none")
        packed = gradient_of(model, logprobs)
    ours, theirs = (((each - exact).norm() / exact.norm()).item() for each in (packed, plain(model)))
    found = f"{ours:.1%} from float32's gradient, where the plain pass is {theirs:.1%} from it"
    assert ours <= 2 * theirs, found
    return found


def attention(folder):
    """The kernel for packed rows against masked blocks: with a sliding window, and with tokens that are not run."""
    row = PackedRow([prompt + RANDOM.choices(range(3, 259), k=RANDOM.randint(1, TOKENS)) for prompt in PROMPTS], DEVICE)
    tokens, gaps = row.input_ids[0], []
    for window, queries in ((None, row.fresh), (50, row.fresh), (None, row.fresh[40:])):
        shapes = [(1, 14, len(queries), 64), (1, 2, len(tokens), 64), (1, 2, len(tokens), 64)]
        inputs = [torch.randn(shape, device=DEVICE).bfloat16().requires_grad_() for shape in shapes]
        ours = FlashAttention(row._branches, queries)(*inputs, 0.2, window)
        exact = BlockAttention(row._branches, queries, tokens, None)(*(x.float() for x in inputs), 0.2, window)
        weights = torch.randn_like(exact)
        found = [(output, *torch.autograd.grad((output * weights).sum(), inputs)) for output in (ours, exact)]
        gaps += [
            ((one - other).float().norm() / other.float().norm()).item() for one, other in zip(*found, strict=True)
        ]
    found = f"outputs and gradients are within {max(gaps):.2%} of float32's"
    assert all(gap < 0.02 for gap in gaps), found
    return found


def cudnn(folder):
    """Time packed passes of changing shapes, with cuDNN's attention and without it, which is our default."""
    model, seconds = load(folder), {}
    for is_on in (False, False, True):  # the first warms up
        torch.backends.cuda.enable_cudnn_sdp(is_on)
        started = time.perf_counter()
        for _ in range(3):
            rows = [prompt + RANDOM.choices(range(3, 259), k=RANDOM.randint(1, TOKENS)) for prompt in PROMPTS]
            PackedRow(rows, DEVICE).run(model, use_cache=False, logits_to_keep=1).logits.sum().backward()
        next(each for each in model.parameters() if each.requires_grad).grad.sum().item()  # it waits for the device
        seconds[is_on] = (time.perf_counter() - started) / 3
    return f"a pass takes {seconds[False]:.2f} s without it, and {seconds[True]:.2f} s with it"


if __name__ == "__main__":
    torch.backends.cuda.enable_cudnn_sdp(False)  # as a run does
    print(globals()[sys.argv[1]](sys.argv[2], **json.loads(sys.argv[3])))
