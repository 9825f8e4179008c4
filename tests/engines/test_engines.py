from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from scipy.stats import chisquare

from conf_train import load_config
from grpokit import InputError
from grpokit.cpu import rollout_layers as linear
from grpokit.engines import decoder, native
from grpokit.engines import kv_cache as cache
from grpokit.engines.engine_proofs import Probe, prove_packing
from grpokit.engines.generate import GenerateEngine
from grpokit.engines.interface import Sampling
from grpokit.engines.native import NativeEngine
from grpokit.forward import packing
from grpokit.models.plan import make_plan
from grpokit.models.proofs import ProofError
from grpokit.rollout.sampler import make_sampler
from tests.tiny import make_model, make_tokenizer

ENDS = tuple(range(100, 130))
PREFIX = [1, 40, 41, 42]
UNEQUAL = [[*PREFIX, *range(start, start + length)] for start, length in [(50, 1), (60, 9), (200, 20), (300, 4)]]
PROBES = [Probe([[1, 40, 41, 42, 43, 44], [1, 40, 50, 51, 52, 53]])]
BATCHES = {
    "a common prefix": UNEQUAL,
    "groups": [UNEQUAL[0]] * 3 + [UNEQUAL[2]] * 2 + [UNEQUAL[1], UNEQUAL[0]],
    "nothing in common": [[7], [8, 9, 10], list(range(200, 215))],
    "one inside another": [PREFIX, UNEQUAL[1], PREFIX[:1]],
    "one row": UNEQUAL[:1],
}
ENGINES = {
    "native": NativeEngine,
    "static": lambda model: NativeEngine(model, static=True),
    "hf": lambda model: GenerateEngine(model, 0),
}


def stock_greedy(model, prompt, max_tokens=24):
    output = model.generate(
        input_ids=torch.tensor([prompt]), max_new_tokens=max_tokens, do_sample=False, eos_token_id=list(ENDS)
    )
    return output[0, len(prompt) :].tolist()


def token_ids(engine, prompts, sampling):
    return [completion.token_ids for completion in engine.generate(prompts, sampling)]


def plain_logprobs(model, prompt, ids, temperature=1):
    logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].float()
    return (logits / temperature).log_softmax(-1)[range(len(ids)), ids].tolist()


def with_adapter(model, **options):
    return get_peft_model(
        model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    ).eval()


@pytest.fixture(params=["our kernels", "torch alone"])
def either_path(request, monkeypatch):
    if request.param == "torch alone":
        for module in (cache, linear, decoder, packing):
            monkeypatch.setattr(module, "load_kernels", lambda: None)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "mistral", "gemma3", "gpt2"])
def test_greedy_tokens_equal_generates(architecture):
    model = with_adapter(make_model(architecture), fan_in_fan_out=architecture == "gpt2")
    prove_packing(model, PROBES)
    for prompts in BATCHES.values():
        expected = [stock_greedy(model, prompt) for prompt in prompts]
        for engine in (NativeEngine(model), NativeEngine(model, static=True)):
            assert token_ids(engine, prompts, Sampling(24, ENDS, 0.0)) == expected


def test_waves_change_nothing(monkeypatch):
    model = make_model()
    expected = [stock_greedy(model, prompt) for prompt in BATCHES["groups"]]
    assert len(set(map(len, expected))) > 1
    monkeypatch.setattr(native, "MAX_ROWS", 4)
    assert token_ids(NativeEngine(model), BATCHES["groups"], Sampling(24, ENDS, 0.0)) == expected


def test_waiting_prompts_take_the_place_of_finished_rows(monkeypatch):
    model, prompts = make_model(), [[*PREFIX, token] for token in range(200, 232)]
    expected = [stock_greedy(model, prompt) for prompt in prompts]
    passes = []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, out: passes.append(ids[0].shape))
    monkeypatch.setattr(native, "MAX_ROWS", 8)
    assert token_ids(NativeEngine(model), prompts, Sampling(24, ENDS, 0.0)) == expected
    one_wave_after_another = sum(max(map(len, expected[start : start + 8])) for start in range(0, 32, 8))
    assert len(passes) < 0.8 * one_wave_after_another
    assert max(rows for rows, tokens in passes if tokens == 1) <= 12


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "mistral"])
def test_the_fused_pass_serves_llamas_relatives_with_their_biases_and_norms(architecture):
    model = with_adapter(make_model(architecture))
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:
            parameter.data.uniform_(0.5, 1.5)
    expected = [stock_greedy(model, prompt) for prompt in UNEQUAL]
    model.get_base_model().model.layers[0].forward = None  # the model's own pass would fail
    assert token_ids(NativeEngine(model), UNEQUAL, Sampling(24, ENDS, 0.0)) == expected


def test_each_history_runs_once_and_finished_rows_are_dropped():
    model = make_model()
    tokens_per_call = []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, out: tokens_per_call.append(ids[0].numel()))
    torch.manual_seed(0)
    completions = token_ids(NativeEngine(model), [UNEQUAL[1]] * 8 + [UNEQUAL[2]] * 8, Sampling(24, ENDS, 0.3))
    assert tokens_per_call[0] == len(UNEQUAL[1]) + len(UNEQUAL[2]) - len(PREFIX)
    histories = {(row // 8, *ids[:length]) for row, ids in enumerate(completions) for length in range(1, len(ids))}
    assert sum(tokens_per_call[1:]) == len(histories) < sum(len(ids) - 1 for ids in completions)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
def test_sampled_logprobs_are_the_models_after_rows_have_moved(architecture):
    model = with_adapter(make_model(architecture))
    prompts = BATCHES["groups"] * 3
    torch.manual_seed(0)
    for prompt, done in zip(prompts, NativeEngine(model).generate(prompts, Sampling(24, ENDS, 0.8)), strict=True):
        assert done.logprobs == pytest.approx(plain_logprobs(model, prompt, done.token_ids, 0.8), abs=1e-3)


@pytest.mark.parametrize("engine", ENGINES)
def test_every_engine_reports_logprobs_at_the_temperature_and_before_its_filters(engine):
    model, sampling = make_model(), Sampling(20, ENDS, 0.8, top_k=9, top_p=0.9, min_p=0.05, suppress_tokens=(5,))
    for prompt, done in zip(UNEQUAL, ENGINES[engine](model).generate(UNEQUAL, sampling), strict=True):
        assert done.logprobs == pytest.approx(plain_logprobs(model, prompt, done.token_ids, 0.8), abs=1e-3)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("engine", ["native", "static"])
def test_large_keys_keep_their_precision_in_16_bits(engine, dtype):
    """Qwen2's biases put a large, equal part into every score, which 16 bits could not hold beside the rest."""
    model = make_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e12})
    for layer in model.model.layers:
        layer.self_attn.q_proj.bias.data[7::16] = layer.self_attn.k_proj.bias.data[7::16] = 1024
        layer.self_attn.q_proj.weight.data[7::16] = layer.self_attn.k_proj.weight.data[7::16] = 0
    model = model.to(dtype)
    for prompt, done in zip(UNEQUAL, ENGINES[engine](model).generate(UNEQUAL, Sampling(8, (), 0.0)), strict=True):
        assert done.logprobs == pytest.approx(plain_logprobs(model, prompt, done.token_ids), abs=0.15)


@pytest.mark.parametrize("engine", ENGINES)
def test_sampled_tokens_follow_the_models_distribution(engine):
    model = make_model()
    model.generation_config.update(do_sample=True, top_k=2, repetition_penalty=5.0, temperature=0.1)  # must be ignored
    prompt, count = UNEQUAL[0], 4000
    with torch.no_grad():
        first = (model(torch.tensor([prompt])).logits[0, -1].double() / 0.7).softmax(-1)
        continued = torch.tensor([[*prompt, token] for token in range(384)])
        second = first @ (model(continued).logits[:, -1].double() / 0.7).softmax(-1)
    torch.manual_seed(0)
    drawn = torch.tensor(token_ids(ENGINES[engine](model), [prompt] * count, Sampling(2, (), 0.7)))
    for position, probabilities in enumerate([first, second]):
        bins = probabilities.argsort().argsort() // 24  # 16 bins of tokens that are about as likely
        observed = torch.bincount(bins[drawn[:, position]], minlength=16)
        assert chisquare(observed, torch.bincount(bins, probabilities) * count).pvalue > 0.001


@pytest.mark.parametrize("engine", ENGINES)
def test_filters_and_suppressed_tokens(engine):
    model = make_model()
    probabilities, ranked = model(torch.tensor([UNEQUAL[0]])).logits[0, -1].softmax(-1).sort(descending=True)
    ranked = ranked.tolist()

    def drawn(**options):
        torch.manual_seed(0)
        return {ids[0] for ids in token_ids(ENGINES[engine](model), [UNEQUAL[0]] * 200, Sampling(1, ENDS, **options))}

    assert drawn(top_k=3) == set(ranked[:3])
    assert drawn(top_p=probabilities[:3].sum().item() - 1e-4) == set(ranked[:3])
    assert drawn(min_p=(probabilities[2] / probabilities[0]).item() - 1e-4) == set(ranked[:3])
    assert drawn(top_k=2, suppress_tokens=(ranked[0],)) == set(ranked[1:3])
    assert drawn(temperature=0.0, suppress_tokens=(ranked[0],)) == {ranked[1]}


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"use_rslora": True}])
def test_rollouts_use_fresh_weights_and_leave_the_model_as_it_was(options):
    model = with_adapter(make_model(), **options).train()
    engine, sampling = NativeEngine(model), Sampling(8, ENDS, 0.0)
    first = token_ids(engine, UNEQUAL, sampling)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.mul_(-1 if "lora_B" in name else 1)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    second = token_ids(engine, UNEQUAL, sampling)
    assert model.training
    assert model.config._attn_implementation == "sdpa"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert first != second == [stock_greedy(model.eval(), prompt, 8) for prompt in UNEQUAL]


@pytest.mark.parametrize("architecture", ["gemma2", "bloom"])
def test_auto_falls_back_and_says_so(architecture, keys, capsys):
    model, config = make_model(architecture), load_config(**keys())
    sampler = make_sampler(config, make_plan(config), model, make_tokenizer())
    assert sampler.engine.name == "hf"
    assert "auto falls back to hf" in capsys.readouterr().err
    assert token_ids(sampler.engine, UNEQUAL, Sampling(24, ENDS, 0.0)) == [stock_greedy(model, p) for p in UNEQUAL]

    config = load_config(**keys(rollout_engine="native"))
    with pytest.raises(InputError, match="Set rollout_engine: hf"):
        make_sampler(config, make_plan(config), model, make_tokenizer())


def test_an_adapter_or_a_lack_of_memory_can_keep_the_kernels_out(monkeypatch):
    assert linear.why_no_cpu_kernels(with_adapter(make_model())) is None
    assert "plain LoRA" in linear.why_no_cpu_kernels(with_adapter(make_model(), use_dora=True))
    monkeypatch.setattr(linear.psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    assert "too little memory" in linear.why_no_cpu_kernels(with_adapter(make_model()))


def test_the_start_up_check_catches_a_patch_that_drops_positions():
    model = make_model()
    forward = model.model.forward
    model.model.forward = lambda **arguments: forward(**arguments | {"position_ids": None})
    with pytest.raises(ProofError, match="differ"):
        prove_packing(model, PROBES)
