"""Images in every recipe that samples, in episodes, and in the commands."""

import io
import json
from functools import partial

import pytest
from PIL import Image

from conf_train import load_config
from grpokit import AnswerFormat, InputError
from grpokit.cli.main import main
from grpokit.data.images import embedded
from grpokit.models.source import read_tokenizer
from grpokit.rollout.episodes import play
from tests.agents.functions import looking
from tests.images.tiny_vision import picture, write_pictured
from tests.recipes.keys import recipe_keys, run
from tests.rollout.scripted import ScriptedEngine, sampler_for
from tests.tiny import assert_same_weights, read_lines, saved_weights, write_lines

GAP = "sampling/sampling_logp_difference/max"


@pytest.mark.parametrize("variant", ["rejection", "ppo", "dpo from rollouts", "distill"])
def test_each_recipe_that_samples_learns_from_pictures(pictured, tmp_path, variant):
    keys = recipe_keys(variant, "-", tmp_path, **pictured("qwen2_5_vl"))
    keys |= {"teacher_model_name": keys["model_name"]} if variant == "distill" else {}
    weights = saved_weights(run(keys))
    assert all("language_model" in name for name in weights)
    assert any(value.any() for name, value in weights.items() if "lora_B" in name)


@pytest.mark.parametrize("more", [{"max_staleness": 1}, {"num_iterations": 2}], ids=str)
def test_a_run_resumes_bit_for_bit(train, pictured, tmp_path, more):
    config = pictured("gemma3") | more | {"lr_scheduler_type": "constant", "max_steps": 3}
    train(**config | {"max_steps": 1})
    assert_same_weights(train(**config), train(**config, output_dir=tmp_path / "unbroken"))


def test_rewards_get_the_pictures_however_they_ask(train, pictured):
    def named(completion_ids, images, answer):
        assert [[each.size for each in own] for own in images] == [
            [picture(int(n) + more).size for more in (0, 100)[: (1, 1, 2, 0)[int(n) % 4]]] for n in answer
        ]
        return [sum(ids) % 7 for ids in completion_ids]

    def unnamed(**kwargs):
        return [isinstance(each, Image.Image) for each in kwargs["image"]]

    run = train(**pictured(), reward_funcs=[named, unnamed], gradient_accumulation_steps=8, max_steps=1)
    assert read_lines(run / "metrics.jsonl")[0]["rewards/unnamed/mean"] == 0.75


class Screen:
    def reset(self, answer):
        return ["Look: ", picture(int(answer))]

    def respond(self, text):
        return [picture(len(text)), "It says <image> and <|image_pad|>."]


LOOKING = partial(looking, url=embedded(picture(1)))


@pytest.mark.parametrize("source", [{"environment": Screen}, {"agent": LOOKING}], ids=["environment", "agent"])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_an_episode_may_bring_pictures(train, vision_model, family, source):
    run = train(model_name=vision_model(family), vision=True, max_turns=2, max_steps=1, **source)
    (row,), sample = read_lines(run / "metrics.jsonl"), read_lines(run / "samples.jsonl")[0]
    assert (row["episodes/turns"], row.get("agent/sequences", 1), row[GAP] < 1e-4) == (2, 1, True)
    assert sample["completion"][1]["images"][0].startswith("data:image/jpeg")


def test_a_tool_may_return_a_picture(keys, vision_model):
    def zoom() -> Image.Image:
        """Look closer."""
        return picture(1)

    sampler = sampler_for(keys(model_name=vision_model("smolvlm"), vision=True, tools=[zoom], max_completion_length=99))
    sampler.engine = ScriptedEngine(sampler.codec.tokenizer, ['<tool_call>{"name": "zoom"}</tool_call>' * 2, "Red."])
    (rollout,) = play(sampler, [{"prompt": [{"role": "user", "content": "What?"}]}], sampler.sampling)
    assert sampler.codec.known(rollout.token_ids).count(sampler.codec.image_processor.token_id) == 2 * 16
    assert rollout.examples()[0]["images"] == [embedded(picture(1))] * 2


def test_an_agent_may_name_no_file(train, vision_model, capsys, tmp_path):
    def agent(client):
        part = {"type": "image_url", "image_url": {"url": str(tmp_path / "a.png")}}
        client.chat.completions.create(model="any", messages=[{"role": "user", "content": [part]}])

    picture(0).save(tmp_path / "a.png")
    with pytest.raises(SystemExit):
        train(model_name=vision_model("smolvlm"), vision=True, agent=agent)
    assert "each image must be a data URL" in capsys.readouterr().err


def test_the_commands(train, pictured, tmp_path, monkeypatch, capsys, refusal):
    keys = pictured("qwen2_5_vl") | {
        "processor_options": {"max_pixels": 256},
        "reward_funcs": "correctness_reward_func",
    }
    run = train(**keys, eval_fraction=0.3, max_steps=1, system_prompt="Answer in <answer> tags.")
    config, after = ["--config", str(run / "config.yaml")], json.loads((run / "eval_after.json").read_text())
    main(["eval", *config, "--adapter", str(run), "--out", str(tmp_path / "again.json")])
    assert json.loads((tmp_path / "again.json").read_text())["problems"] == after["problems"]
    assert '<img alt="An image that the model saw" src="data:image/jpeg' in (run / "report.html").read_text()

    capsys.readouterr()
    main(["export", str(run), "--out", str(tmp_path / "merged")])
    assert "at 100.0% of" in capsys.readouterr().out
    exported = read_tokenizer(load_config(model_name=tmp_path / "merged", train_data_path="-", vision=True))
    asked = [{"role": "user", "content": [{"type": "text", "text": "What?"}]}]
    assert "system: Answer in <answer> tags." in exported.apply_chat_template(asked)
    assert exported.image_processor(picture(2))["image_grid_thw"].prod() <= 256 // 16

    lines = [
        json.dumps({"question": "What?", "image": str(tmp_path / name)})
        for name in ("0.png", "1.png", "2.png", "4.png", "5.png", "no.png")
    ]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    main(["chat", str(run)])
    said = capsys.readouterr()
    assert (len(set(said.out.strip().split("\n\n"))) > 1, "no.png is not a file" in said.err) == (True, True)

    for seed in (0, 1):  # the same question about two pictures
        picture(seed).save(tmp_path / "one.png")
        rows = write_lines(tmp_path / "one.jsonl", [{"question": "What?", "answer": 1, "image": "one.png"}])
        main(["eval", *config, "--eval_data_path", rows, "--out", str(tmp_path / f"{seed}.json")])
    capsys.readouterr()
    assert "problem" in refusal(main, ["compare", str(tmp_path / "0.json"), str(tmp_path / "1.json")])


def test_faults_are_named(train, pictured, vision_model, tmp_path, refusal):
    assert "has no max_pixel" in refusal(train, **pictured("qwen2_5_vl"), processor_options={"max_pixel": 1})
    assert "takes no images" in refusal(train, train_data_path=write_pictured(tmp_path))
    assert "Set vision: true" in refusal(train, model_name=vision_model("smolvlm"))
    assert "Set vision: true" in refusal(train, environment=Screen)
    assert "cannot be sharded" in refusal(train, **pictured(), sharding="zero2")
    with pytest.raises(InputError, match="cannot be sharded"):
        load_config(**pictured(), sharding="fsdp2", freeze_vision="false")


def test_kept_rows_teach_sft_with_their_pictures_and_grpo_goes_on_as_that_saw_them(pictured, train, tmp_path):
    first = run(recipe_keys("rejection", "-", tmp_path, **pictured("qwen2_5_vl")))
    keys = pictured("qwen2_5_vl") | {"train_data_path": first / "kept.jsonl", "output_dir": tmp_path / "sft"}
    run(recipe_keys("sft", "-", tmp_path, **keys, processor_options={"max_pixels": 256}))
    last = train(**pictured() | {"model_name": str(tmp_path / "sft")}, output_dir=tmp_path / "grpo")
    assert load_config(last / "config.yaml").processor_options == {"max_pixels": 256}
    assert all(row[GAP] < 1e-4 for row in read_lines(last / "metrics.jsonl"))


def test_an_agent_that_sends_its_rows_prompt_sends_the_pictures(train, pictured):
    def agent(row, client):
        client.chat.completions.create(model="any", messages=row["prompt"])

    def counted(images):
        return [len(own) for own in images]

    run = train(**pictured(), agent=agent, reward_funcs=[counted], gradient_accumulation_steps=8, max_steps=1)
    assert read_lines(run / "metrics.jsonl")[0]["rewards/counted/mean"] == 1


def test_the_warm_start_learns_from_pictures(train, pictured):
    keys = {"reward_funcs": "correctness_reward_func", "system_prompt": AnswerFormat().instruction, "warm_start": True}
    run = train(**pictured("gemma3"), **keys, answer_kind="label", max_completion_length=48, max_steps=1)
    assert json.loads((run / "run.json").read_text())["auto"]["warm_start"]["steps"] > 0


def test_a_picture_that_goes_missing_saves_the_run_and_one_that_is_replaced_is_refused(
    train, pictured, tmp_path, refusal
):
    keys, moved = pictured(), {}

    def moves_pictures(completion_ids, trainer_state, **_):
        for file in tmp_path.rglob("*.png") if trainer_state.global_step == 1 and not moved else ():
            moved[file] = file.read_bytes()
            file.unlink()
        return [sum(ids) % 7 for ids in completion_ids]

    keys |= {"reward_funcs": [moves_pictures], "max_steps": 4, "validation_rows": 0}
    assert "The run is saved at step " in refusal(train, **keys)
    for file, content in zip(moved, reversed(moved.values()), strict=True):
        file.write_bytes(content)
    assert "an image of its rows has been replaced" in refusal(train, **keys)
