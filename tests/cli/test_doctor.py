import pytest

from grpokit.cli.main import main
from grpokit.engines.interface import Completion
from grpokit.engines.native import NativeEngine


def test_it_describes_the_machine_and_takes_two_steps(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main(["doctor", "--load_in_4bit", "--backend", "transformers"])
    block = capsys.readouterr().out.split("```")[1]
    assert all(
        part in block for part in ("cpu:", "sandbox:", "trl 1.15.0", "auto:      device cpu, backend transformers")
    )
    assert "two steps: passed with device cpu" in block
    assert not list(tmp_path.iterdir())


def test_a_sampler_that_disagrees_fails_it_and_the_block_is_still_printed(capsys, monkeypatch):
    real = NativeEngine.generate

    def generate(engine, prompts, sampling):
        shift = sampling.temperature  # the greedy check at start-up sees nothing
        return [
            Completion(each.token_ids, [v - shift for v in each.logprobs]) for each in real(engine, prompts, sampling)
        ]

    monkeypatch.setattr(NativeEngine, "generate", generate)
    with pytest.raises(SystemExit) as stop:
        main(["doctor"])
    assert stop.value.code == 1
    assert "FAILED: RunError: The sampler and the trainer differ by 1 a token" in capsys.readouterr().out


def test_a_choice_that_cannot_work_and_a_run_of_ones_own_are_refused(refusal):
    assert "vLLM needs a GPU" in refusal(main, ["doctor", "--use_vllm"])
    assert "brings its own tiny run" in refusal(main, ["doctor", "--model_name", "mine"])
