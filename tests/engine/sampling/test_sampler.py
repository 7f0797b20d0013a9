"""Each back end's sampler, against transformers' processors and itself in other batches."""

from array import array
from collections import Counter
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.generation import logits_process as oracle

from pagewarden_engine.backends.cpu.backend import CpuBackend
from pagewarden_engine.backends.cpu.chooser import CpuChooser
from pagewarden_engine.backends.torch_chooser import TorchChooser
from pagewarden_engine.protocol.options import SamplingOptions
from pagewarden_engine.protocol.step import Draws, Opening
from pagewarden_engine.sampling import sampler as sampler_module
from pagewarden_engine.sampling.randomness import uniform_pairs
from pagewarden_engine.sampling.sampler import Sampler
from tests.engine.backends.test_cpu_matmul import FLOAT_SETS

VOCABULARY = 1003  # not a whole number of tiles or vectors
VALID = torch.arange(VOCABULARY) < 990
VALID[[0, 300]] = False
TILE = 256
GREEDY = SamplingOptions(temperature=0)


class Samplers:
    """Makes samplers on one back end, and logits in its type."""

    kind = None

    @classmethod
    def make(cls, valid=VALID):
        valid = valid.numpy()
        if cls.kind == "torch":
            return Sampler(TorchChooser(valid), valid)
        return Sampler(CpuChooser(valid, CpuBackend(2, cls.kind).device), valid)

    @classmethod
    def logits(cls, tensor):
        return tensor if cls.kind == "torch" else tensor.numpy()


@pytest.fixture(autouse=True, scope="module", params=["torch", *FLOAT_SETS])
def _each_chooser(request):
    threads, Samplers.kind = torch.get_num_threads(), request.param
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def random_logits(seed, size=VOCABULARY):
    return 3 * torch.randn(size, generator=torch.Generator().manual_seed(seed))


@dataclass
class Case:
    options: SamplingOptions
    logits: torch.Tensor
    negative: torch.Tensor | None = None
    prompt: list[int] = field(default_factory=lambda: [1])
    output: list[int] = field(default_factory=list)


def sample(cases, valid=VALID):
    """One draw for each case, in one step, with the rows of logits in reverse order."""
    sampler, draws = Samplers.make(valid), Draws()
    logits, rows, negative_rows = [], [], []
    for key, case in enumerate(cases):
        sampler.open(Opening(key, case.options, case.prompt, [case.output]))
        draws.requests.append(key)
        draws.choices.append(0)
        draws.positions.append(len(case.output))
    for case in reversed(cases):
        rows.insert(0, len(logits))
        negative_rows.insert(0, -1 if case.negative is None else len(logits) + 1)
        logits += [case.logits] if case.negative is None else [case.logits, case.negative]
    return sampler.sample(
        Samplers.logits(torch.stack(logits)), draws, np.int32(rows), np.int32(negative_rows)
    )


def many_tokens(case, count, valid=VALID):
    cases = [replace(case, options=replace(case.options, seed=seed)) for seed in range(count)]
    result = sample(cases, valid)
    assert result.broken == []
    return result.tokens


def expected_probabilities(case):
    options, scores = case.options, case.logits[None].clone()
    ids = torch.tensor([case.prompt + case.output])
    if case.negative is not None:
        guide = oracle.UnbatchedClassifierFreeGuidanceLogitsProcessor(
            options.guidance_scale,
            lambda *_, **__: SimpleNamespace(logits=case.negative[None, None], get={}.get),
        )
        scores = guide(ids, scores)
    for token, bias in options.logit_bias.items():
        scores[0, token] += bias
    scores = oracle.RepetitionPenaltyLogitsProcessor(float(options.repetition_penalty))(ids, scores)
    for token, count in Counter(case.output).items():
        scores[0, token] -= options.presence_penalty + count * options.frequency_penalty
    if len(case.output) < options.min_tokens:
        scores[0, list(options.stop_ids)] = -torch.inf
    scores[0, ~VALID] = -torch.inf
    for warper in (
        oracle.TemperatureLogitsWarper(float(options.temperature)),
        oracle.TopKLogitsWarper(options.top_k or VOCABULARY),
        oracle.TopPLogitsWarper(options.top_p),
        oracle.MinPLogitsWarper(options.min_p),
    ):
        scores = warper(ids, scores)
    return scores[0].softmax(0)


def cases(**extremes):
    def option(name, neutral, *values):
        values += extremes.get(name, ())
        return st.just(neutral) | st.sampled_from(values)

    tokens = st.integers(0, 40)
    options = st.builds(
        SamplingOptions,
        seed=st.integers(0, 2**64 - 1),
        temperature=option("temperature", 1.0, 0.3, 0.8, 2.5),
        top_k=option("top_k", 0, 1, 7, 300),
        top_p=option("top_p", 1.0, 0.2, 0.7, 0.95),
        min_p=option("min_p", 0.0, 0.01, 0.3),
        repetition_penalty=option("repetition_penalty", 1.0, 0.5, 1.3),
        presence_penalty=option("presence_penalty", 0.0, -2.0, 0.7),
        frequency_penalty=option("frequency_penalty", 0.0, -0.4, 2.0),
        logit_bias=st.dictionaries(tokens, option("bias", 9.0, -5.0, 4.0), max_size=3),
        guidance_scale=option("guidance_scale", 1.5, -1.0, 0.0, 1.0, 3.0),
        stop_ids=st.frozensets(tokens, max_size=20),
        min_tokens=st.integers(0, 8),
        logprobs=st.none() | st.integers(0, 20),
    )
    # The tokens that options name are among the likeliest, so that those options matter.
    lift = 5.0 * (torch.arange(VOCABULARY) <= 40)
    logits = st.integers(0, 10**6).map(lambda seed: random_logits(seed) + lift)
    return st.builds(
        Case,
        options,
        logits | logits.map(torch.round) if extremes else logits,
        st.none() | logits,
        st.lists(tokens, min_size=1, max_size=10),
        st.lists(tokens, max_size=10),
    )


EXTREME_CASES = cases(
    temperature=(0.0, 1e-45, 100.0),
    top_k=(VOCABULARY - 1, 2**31 - 1),
    top_p=(1e-45, 1 - 2**-24),
    min_p=(1e-45, 1.0),
    repetition_penalty=(0.01, 100.0),
    bias=(-100.0, 100.0),
    guidance_scale=(-100.0, 100.0),
)
quickly = settings(max_examples=30, deadline=None, derandomize=True, database=None)


@quickly
@given(st.lists(cases(), min_size=1, max_size=5))
def test_the_distribution_is_that_of_transformers(batch):
    """Random numbers that aim at the middle of a token's share must draw that very token."""
    aimed, targets, uniforms = [], [], []
    for case in batch:
        shares = expected_probabilities(case).double()
        tiles = torch.nn.functional.pad(shares, (0, -VOCABULARY % TILE)).view(-1, TILE)
        likely = (shares > 1e-4).nonzero().flatten()
        by_share = likely[shares[likely].argsort()].tolist()
        for token in {*by_share[:3], *by_share[:: len(by_share) // 8 + 1], by_share[-1]}:
            tile, place = divmod(token, TILE)
            aimed.append(case)
            targets.append(token)
            uniforms.append([middle_of(tiles.sum(1), tile), middle_of(tiles[tile], place)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampler_module, "uniform_pairs", lambda *_: np.array(uniforms))
        assert list(sample(aimed).tokens) == targets


def middle_of(shares, index):
    return float((shares[:index].sum() + shares[index] / 2) / shares.sum())


@quickly
@given(st.lists(EXTREME_CASES, min_size=2, max_size=8))
def test_a_draw_is_valid_and_does_not_depend_on_its_batch(batch):
    together = sample(batch)
    assert together.broken == []
    for draw, case in enumerate(batch):
        alone = sample([case])
        assert together.tokens[draw] == alone.tokens[0]
        assert together.logprobs.get(draw) == alone.logprobs.get(0)
        assert VALID[alone.tokens[0]]
        if len(case.output) < case.options.min_tokens:
            assert alone.tokens[0] not in case.options.stop_ids


def test_a_real_vocabulary_in_a_large_batch():
    size = 49152
    valid = torch.ones(size, dtype=torch.bool)
    styles = [{"temperature": 0}, {}, {"top_p": 0.9}, {"top_k": 40, "min_p": 0.01}]
    batch = [
        Case(SamplingOptions(seed=i, logprobs=i % 3, **styles[i % 4]), random_logits(i, size))
        for i in range(23)
    ]
    batch[17].logits[5] = torch.nan
    together = sample(batch, valid)
    assert together.broken == [17]
    for draw, case in enumerate(batch):
        alone = sample([case], valid)
        assert together.tokens[draw] == alone.tokens[0]
        assert together.logprobs.get(draw) == alone.logprobs.get(0)


def test_tokens_follow_the_distribution():
    case = Case(SamplingOptions(temperature=1.5, top_k=30), random_logits(1))
    count = 4000
    observed = torch.bincount(torch.tensor(many_tokens(case, count)), minlength=VOCABULARY)
    expected = count * expected_probabilities(case)
    kept = expected > 0
    assert observed[~kept].sum() == 0
    chi_square = ((observed - expected)[kept] ** 2 / expected[kept]).sum()
    assert chi_square < 58.3  # the 99.9th percentile with 29 degrees of freedom


def test_random_numbers_are_uniform_and_unrelated_along_every_input():
    count = 20_000
    run, zeros = np.arange(count, dtype=np.int32), np.zeros(count, np.int32)
    pairs = [
        uniform_pairs(run.astype(np.uint64), zeros, zeros),
        uniform_pairs(zeros.astype(np.uint64), run, zeros),
        uniform_pairs(zeros.astype(np.uint64), zeros, run),
    ]
    series = np.concatenate([part for pair in pairs for part in (pair[1:], pair[:-1])], axis=1).T
    assert np.abs(np.corrcoef(series) - np.eye(len(series))).max() < 0.03
    assert np.abs(np.sort(series) - np.linspace(0, 1, count - 1)).max() < 0.015


@pytest.mark.parametrize(
    "option",
    [{"temperature": 0}, {"temperature": 1e-45}, {"top_k": 1}, {"top_p": 1e-45}, {"min_p": 1}],
    ids=str,
)
def test_the_narrowest_options_give_the_best_valid_token(option):
    logits = random_logits(2)
    logits[[300, 995, 700]] = torch.tensor([50.0, 60.0, 13.0])
    assert set(many_tokens(Case(SamplingOptions(**option), logits), 30)) == {700}


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ({"temperature": 0}, [3]),
        ({"top_k": 2}, [3, 200, 600, 900]),
        ({"top_p": 0.4}, [3, 200]),
        ({"top_k": 1, "top_p": 0.6}, [3, 200, 600]),
    ],
    ids=str,
)
def test_ties(option, expected):
    logits = torch.zeros(VOCABULARY)
    logits[[3, 200, 600, 900]] = 20.0
    assert sorted(set(many_tokens(Case(SamplingOptions(**option), logits), 60))) == expected


def test_logprobs_are_the_models_own_and_list_only_valid_ids():
    logits = random_logits(3).round()
    logits[995] = 12
    options = SamplingOptions(
        temperature=0.5, top_k=3, logit_bias={7: 100}, guidance_scale=2, logprobs=20
    )
    result = sample([Case(GREEDY, logits), Case(options, logits, random_logits(4))])
    expected = logits.log_softmax(0)
    top = expected.masked_fill(~VALID, -torch.inf).argsort(descending=True, stable=True)[:20]
    assert result.tokens[1] == 7
    [(draw, (logprob, ids, values))] = result.logprobs.items()
    assert (draw, ids) == (1, top.tolist())
    assert [logprob, *values] == pytest.approx(expected[[7, *ids]].tolist(), abs=2e-6)


def test_a_tiny_tokenizer_limits_alternatives_and_survives_stopping_on_everything():
    valid = torch.tensor([False, True, True, False])
    options = SamplingOptions(logprobs=20, stop_ids=frozenset({1, 2, 9}), min_tokens=1)
    result = sample([Case(options, torch.tensor([9.0, 1.0, 2.0, 9.0]))], valid)
    assert result.broken == []
    assert result.tokens[0] in (1, 2)
    assert result.logprobs[0].top_ids == [2, 1]


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("where", [slice(5, 6), slice(None)], ids=["one", "all"])
def test_a_broken_row_is_reported_and_harms_no_other(poison, where):
    good, bad = random_logits(5), random_logits(6)
    bad[where] = poison
    styles = [{"temperature": 0}, {}, {"top_p": 0.9}, {"top_k": 5, "min_p": 0.1}]
    for style in styles:
        options = SamplingOptions(logprobs=2, guidance_scale=2, **style)
        bystander = Case(options, good)
        result = sample([Case(options, bad), bystander, Case(options, good, negative=bad)])
        alone = sample([bystander])
        assert result.broken == [0, 2]
        assert VALID[list(result.tokens)].all()
        assert (result.tokens[1], result.logprobs) == (alone.tokens[0], {1: alone.logprobs[0]})
        assert sample([Case(options, bad)]).broken == [0]


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_broken_row_is_reported_among_plain_greedy_draws(poison):
    good = random_logits(5).masked_fill(~VALID, -50)
    bad = good.clone()
    bad[5] = poison
    result = sample([Case(GREEDY, good), Case(GREEDY, bad)])
    assert (result.tokens[0], result.broken) == (good.argmax(), [1])


def test_each_choice_keeps_its_own_penalties_and_they_can_be_rebuilt():
    options = SamplingOptions(seed=9, repetition_penalty=1.5, frequency_penalty=1, top_k=5)
    logits = random_logits(7)

    def generate(sampler, positions):
        steps = []
        for position in positions:
            draws = Draws(array("i", [4, 4]), array("i", [0, 1]), array("i", [position] * 2))
            rows, negative_rows = np.int32([0, 0]), np.int32([-1, -1])
            steps.append(
                sampler.sample(
                    Samplers.logits(logits[None].clone()), draws, rows, negative_rows
                ).tokens
            )
        return [list(output) for output in zip(*steps, strict=True)]

    sampler = Samplers.make()
    sampler.open(Opening(4, options, [1], [[], []]))
    outputs = generate(sampler, range(20))
    assert outputs[0] != outputs[1]
    for position, token in enumerate(outputs[0]):
        assert sample([Case(options, logits, output=outputs[0][:position])]).tokens[0] == token

    rest = [output[8:] for output in outputs]
    assert generate(sampler, range(8, 20)) == rest
    sampler.close(4)
    sampler.close(4)
    sampler.open(Opening(4, options, [1], [output[:8] for output in outputs]))
    assert generate(sampler, range(8, 20)) == rest


def test_a_step_without_draws():
    none = np.zeros(0, np.int32)
    assert not Samplers.make().sample(torch.zeros(0, VOCABULARY), Draws(), none, none).tokens
