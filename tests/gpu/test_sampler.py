"""The torch sampler on the device, against itself on the host, one draw at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from pagewarden_engine.backends.torch_chooser import TorchChooser
from pagewarden_engine.protocol.options import SamplingOptions
from pagewarden_engine.protocol.step import Draws, Opening, StepResult, int32s
from pagewarden_engine.sampling.sampler import Sampler

VOCABULARY = 9000  # not whole tiles, and past the row length at which CUDA's sort changes method
OPTIONS = [
    SamplingOptions(temperature=0, logprobs=5),
    SamplingOptions(),
    SamplingOptions(temperature=1e-45),
    SamplingOptions(top_k=7),
    SamplingOptions(top_p=0.6, logprobs=0),
    SamplingOptions(temperature=0.7, top_k=40, top_p=0.8, min_p=0.05, logprobs=20),
    SamplingOptions(top_k=3, repetition_penalty=1.5, presence_penalty=1, frequency_penalty=1),
    SamplingOptions(logit_bias={5: 100, 6: 50}, stop_ids=frozenset({5}), min_tokens=2),
    SamplingOptions(temperature=0, guidance_scale=2),
]


def sample(logits, together):
    """Draw i reads row i. The last row is the negative prompt's."""
    count = len(logits) - 1
    valid = np.arange(VOCABULARY) < VOCABULARY - 100
    sampler = Sampler(TorchChooser(valid, logits.device), valid)
    draws, negative_rows = Draws(), np.full(count, -1, np.int32)
    for key, likeliest in enumerate(logits[:count].topk(3).indices.tolist()):
        options = replace(OPTIONS[key % len(OPTIONS)], seed=key)
        sampler.open(Opening(key, options, likeliest[:1], [likeliest[1:2]]))
        draws.requests.append(key)
        draws.choices.append(0)
        draws.positions.append(1)
        if options.guidance_scale != 1:
            negative_rows[key] = count
    rows = np.arange(count, dtype=np.int32)
    if together:
        return sampler.sample(logits, draws, rows, negative_rows)
    joined = StepResult(int32s())
    for key in range(count):
        one = slice(key, key + 1)
        lone = Draws(draws.requests[one], draws.choices[one], draws.positions[one])
        result = sampler.sample(logits, lone, rows[one], negative_rows[one])
        joined.tokens += result.tokens
        joined.broken += [key for _ in result.broken]
        if result.logprobs:
            joined.logprobs[key] = result.logprobs[0]
    return joined


@pytest.mark.parametrize("count", [len(OPTIONS), 300])
def test_the_device_draws_the_same_tokens_as_the_host(device, count):
    # A few tokens hold nearly all the mass, so rounding does not move a draw over a boundary.
    logits = 6 * torch.randn(count + 1, VOCABULARY, generator=torch.Generator().manual_seed(0))
    logits[5] = torch.nan
    expected = sample(logits, together=False)
    actual = sample(logits.to(device), together=True)

    assert actual.broken == expected.broken == [5]
    assert actual.tokens == expected.tokens
    assert actual.logprobs.keys() == expected.logprobs.keys()
    for draw, (logprob, ids, values) in expected.logprobs.items():
        reported = actual.logprobs[draw]
        assert reported.top_ids == ids
        assert [reported.logprob, *reported.top_logprobs] == pytest.approx(
            [logprob, *values], abs=1e-4
        )
