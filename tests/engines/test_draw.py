import pytest
import torch

from grpokit.engines.interface import Sampling, draw

NONE = torch.tensor([], dtype=torch.long)


@pytest.mark.parametrize("vocabulary", [5, 128, 300])
def test_a_greedy_draw_takes_the_first_of_the_likeliest(vocabulary):
    torch.manual_seed(0)
    logits, rows = torch.randint(-30, -10, (50, vocabulary)).float(), torch.randint(50, (80,))
    assert torch.equal(draw(logits, rows, Sampling(1, (), 0.0), NONE)[0], logits.argmax(-1)[rows])


def test_tokens_are_drawn_as_often_as_they_are_likely_and_an_impossible_one_never():
    torch.manual_seed(0)
    probs = torch.zeros(2, 400)
    probs[0, [1, 127, 128, 399]] = probs[1, [130, 131, 255, 256]] = torch.tensor([0.1, 0.2, 0.3, 0.4])
    rows = torch.arange(2).repeat(20_000)
    tokens, logprobs = draw(probs.log(), rows, Sampling(1, ()), NONE)
    shares = torch.stack([tokens[rows == row].bincount(minlength=400) / 20_000 for row in range(2)])
    assert torch.equal(shares > 0, probs > 0)
    torch.testing.assert_close(shares, probs, rtol=0, atol=0.015)
    torch.testing.assert_close(logprobs, probs[rows, tokens].log())
