"""OpenAI's own client, and the page in headless Chromium."""

import openai
import pytest
import torch
from peft import PeftModel
from playwright.sync_api import sync_playwright

from grpokit import InputError
from grpokit.scoring.rewards import Reward
from rewards.judge import judge_reward_func
from tests import processes
from tests.service.server import KEY, long_step, serving, step
from tests.tiny import make_model, make_tokenizer, save_model, settings

ASKED = [{"role": "user", "content": "How many coins?"}]
GREEDY = {"temperature": 0, "max_tokens": 12}


@pytest.fixture
def api(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY) as client:
        yield client


def greedy(model, prompt):
    tokenizer = make_tokenizer()
    text = (
        prompt
        if isinstance(prompt, str)
        else tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    )
    ids = torch.tensor([tokenizer(text)["input_ids"]])
    written = model.generate(input_ids=ids, do_sample=False, max_new_tokens=12)[0, ids.shape[1] :].tolist()
    return tokenizer.decode([each for each in written if each not in range(100, 130)], skip_special_tokens=True)


def test_the_base_model_a_saved_sampler_and_a_finished_run_answer_as_they_do_directly(server, api, run, tmp_path):
    step(run, 0, rate=0.05)
    path, other_base = run.save_weights_for_sampler("mine").result().path, save_model(tmp_path / "qwen", "qwen2")
    processes.finished(processes.train, settings(other_base, server.folder), log=tmp_path / "log")
    models = {
        server.model: (make_model(), []),
        path: (server.plain_model(run), []),
        "run": (
            PeftModel.from_pretrained(make_model("qwen2"), server.folder / "run/adapter"),
            [{"role": "system", "content": "Count."}],
        ),
    }
    assert [model.id for model in api.models.list()] == list(models)
    replies = set()
    for name, (model, preamble) in models.items():
        assert api.completions.create(model=name, prompt="Ava has", **GREEDY).choices[0].text == greedy(
            model, "Ava has"
        )
        reply = api.chat.completions.create(model=name, messages=ASKED, **GREEDY).choices[0].message.content
        chunks = api.chat.completions.create(model=name, messages=ASKED, stream=True, **GREEDY)
        assert reply == "".join(chunk.choices[0].delta.content for chunk in chunks) == greedy(model, preamble + ASKED)
        replies.add(reply)
    assert len(replies) == 3


def test_stops_seeds_choices_and_usage(server, api):
    call = {"model": server.model, "prompt": "Ava has", "max_tokens": 40, "seed": 3}
    whole = api.completions.create(**call, n=2)
    assert [choice.text for choice in api.completions.create(**call, n=2).choices] == [
        choice.text for choice in whole.choices
    ]
    assert whole.choices[0].text != whole.choices[1].text
    text = api.completions.create(**call).choices[0].text
    stop = next(text[n : n + 3] for n in range(1, len(text)) if text[n : n + 3].isascii())
    *chunks, last = api.completions.create(**call, stop=stop, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(stop)]
    assert (chunks[-1].choices[0].finish_reason, last.usage.prompt_tokens) == (
        "stop",
        len(make_tokenizer()("Ava has")["input_ids"]),
    )
    assert api.completions.create(**call | {"max_tokens": 1}).choices[0].finish_reason == "length"


def test_a_stream_comes_in_pieces(tmp_path):
    endless = make_model()
    endless.generation_config.eos_token_id = 2
    endless.save_pretrained(save_model(tmp_path / "endless"))
    with serving(str(tmp_path / "endless"), tmp_path, suppress_tokens=2) as server:
        api = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY)
        call = {"model": server.model, "messages": ASKED, "max_completion_tokens": 400, "seed": 0, "stop": "never said"}
        pieces = [chunk.choices[0].delta.content for chunk in api.chat.completions.create(**call, stream=True)]
        assert ("".join(pieces), len(pieces) > 2) == (
            api.chat.completions.create(**call).choices[0].message.content,
            True,
        )
        with api.chat.completions.stream(**call) as stream:
            *_, last = (event.snapshot for event in stream if event.type == "chunk")
        assert last.choices[0].message.role == "assistant"


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model": "gpt2"}, openai.NotFoundError, "no model 'gpt2'"),
        ({"model": "../run"}, openai.NotFoundError, "no model"),
        ({"max_tokens": 300}, openai.BadRequestError, "maximum context length is 300"),
        ({"temperature": -1}, openai.BadRequestError, "temperature"),
        ({"tools": [{"type": "function"}]}, openai.BadRequestError, "tools: .*has no name"),
        ({"tool_choice": "required"}, openai.BadRequestError, "a tool that is not in tools"),
        ({"logprobs": True, "top_logprobs": 3}, openai.BadRequestError, "top_logprobs: .*does not support"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}, "strict": True}}},
            openai.BadRequestError,
            "cannot be enforced",
        ),
        ({"messages": [{"role": "user"}]}, openai.BadRequestError, "lacks its text"),
        (
            {"messages": [{"role": "user", "content": "a" * 99_999}]},
            openai.BadRequestError,
            "maximum context length is 300",
        ),
    ],
)
def test_a_bad_request_is_explained(server, api, changes, error, message):
    with pytest.raises(error, match=message):
        api.chat.completions.create(**{"model": server.model, "messages": ASKED} | changes)


def test_the_page_shows_runs_the_queue_losses_and_checkpoints(server, client, program, tmp_path):
    hostile = "<script>document.title='hacked'</script>"
    run = client.create_lora_training_client(server.model, rank=2, user_metadata={"note": hostile}).result()
    for seed in range(3):
        step(run, seed)
    path = run.save_state("shown").result().path
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright, long_step(server, run, tmp_path):
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=flags)
        page = browser.new_page(http_credentials={"username": "me", "password": KEY})
        page.goto(server.url)
        section = page.locator("section", has_text=run.model_id)
        assert all(text in section.inner_text() for text in ("In memory", "3 steps", path, hostile))
        assert len(set(section.locator("polyline").get_attribute("points").split())) == 3
        assert page.inner_text("#queue") == "Working on: 1 forward_backward. Waiting: nothing."
        assert page.title() == "grpokit serve"
        page.screenshot(path=tmp_path / "page.png")
    assert "swagger-ui" in server.http.get("/docs").text


def test_the_judge_asks_this_server_and_fails_where_its_model_talks_nonsense(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    shorter = "Judge by this rubric: {rubric} End with a line, {meaning}: {form}"  # this server reads 300 tokens
    monkeypatch.setattr("rewards.judge.INSTRUCTION", shorter)
    options = {"rubric": "Be brief.", "judge_model": server.model, "base_url": f"{server.url}/v1", "max_tokens": 4}
    options["api_key_variable"] = "OPENAI_API_KEY"
    judge, logged = Reward("judge", judge_reward_func, options), []
    with pytest.raises(InputError, match="no verdict of the judge can be read"):
        judge(prompts=["Q"], completions=["A"], log_metric=lambda *metric: logged.append(metric))
    assert dict(logged)["total/judge_tokens"] > 100
