"""An answer that goes on past its window. The model's own is 512 tokens, in pages of 16."""

import os
import re
import signal

import pytest

import pagewarden
from pagewarden import LengthLimit
from tests.support.server import wait_until
from tests.support.streams import bits, finish, ids

ENDLESS = {"ignore_eos": True, "seed": 3, "logprobs": 2}


def rolls_of(prompt, output, window, keep_tokens):
    """For each roll: the tokens that stay, and how many have been written by then."""
    seen = list(prompt)
    for written, token in enumerate(output):
        if len(seen) == window:
            seen = seen[:keep_tokens] + seen[-((window - keep_tokens) // 2) :]
            yield seen.copy(), written
        seen.append(token)


def test_five_thousand_tokens_in_sixteen_pages_with_the_same_bits_across_a_kill(faulty, switches):
    client, rolling = faulty.client, {"window": 256, "keep_tokens": 20}
    request = {"prompt_ids": ids(40), "max_tokens": 5000, "rolling": rolling, **ENDLESS}
    quote = client.quote(**request)
    assert (quote.required_pages, quote.max_tokens) == (16, 5000)
    undisturbed = client.complete(**request)
    [choice] = undisturbed.choices
    assert (len(choice.token_ids), choice.length_limit) == (
        5000,
        LengthLimit.LENGTH_LIMIT_MAX_TOKENS,
    )
    assert choice.usage.rolls == len(list(rolls_of(ids(40), choice.token_ids, **rolling))) == 41

    restarts = client.cache_stats().worker_restarts
    stream, messages, written, held = client.generate(**request), [], 0, set()
    for message in stream:
        messages.append(message)
        before, written = written, written + len(message.token_ids)
        if before // 100 < written // 100:
            stats = client.cache_stats()
            held.add(stats.used_pages + stats.reserved_pages)
        if before < 600 <= written:
            with switches.on("hold_step"):
                os.kill(faulty.worker_pid, signal.SIGKILL)
    again = finish(stream, *messages)
    assert bits(again) == bits(undisturbed)
    assert max(held) == 16
    wait_until(client.health)
    assert client.cache_stats().worker_restarts == restarts + 1


@pytest.mark.parametrize(("length", "keep_tokens"), [(30, 0), (63, 17), (5, 40), (30, 62)])
def test_after_a_roll_the_logprobs_are_a_fresh_requests_on_the_kept_tokens(
    client, length, keep_tokens
):
    rolling = {"window": 64, "keep_tokens": keep_tokens}
    request = {"prompt_ids": ids(length), "n": 2, "max_tokens": 100, "rolling": rolling}
    for choice in client.complete(**request, **ENDLESS).choices:
        rolls = list(rolls_of(ids(length), choice.token_ids, **rolling))
        assert choice.usage.rolls == len(rolls) > 1
        for kept, written in (rolls[0], rolls[-1]):
            after = slice(written, written + 64 - len(kept))
            fresh = client.complete(
                prompt_ids=kept + choice.token_ids[after],
                prompt_logprobs=True,
                logprobs=2,
                max_tokens=1,
            )
            assert fresh.prompt_logprobs[len(kept) - 1 :] == choice.logprobs[after]


def test_a_negative_prompt_rolls_by_its_own_length(client):
    rolling = {"window": 48, "keep_tokens": 3}
    prompts, greedy = (ids(20), ids(41, 9)), {"temperature": 0, "guidance_scale": 2}
    output = (
        client.complete(
            prompt_ids=prompts[0],
            negative_ids=prompts[1],
            max_tokens=60,
            rolling=rolling,
            ignore_eos=True,
            **greedy,
        )
        .choices[0]
        .token_ids
    )

    def seen(prompt, written):
        kept, start = [(prompt, 0), *rolls_of(prompt, output[: written + 1], **rolling)][-1]
        return kept + output[start:written]

    for written in (6, 7, 8, 27, 28, 29, 30, 59):
        positive, negative = (seen(prompt, written) for prompt in prompts)
        fresh = client.complete(prompt_ids=positive, negative_ids=negative, max_tokens=1, **greedy)
        assert fresh.choices[0].token_ids == [output[written]]


def test_a_constraint_and_the_penalties_see_the_whole_answer(client):
    request = {"prompt": "Hi", "rolling": {"window": 16}, "max_tokens": 100}
    pattern = "[a-m]{50}[0-9]{20}"
    matched = client.complete(**request, regex=pattern)
    assert re.fullmatch(pattern, matched.text)
    assert matched.usage.rolls > 1

    # The token is drawn until its penalty has outgrown its bias, which no one window would allow.
    penalized = {"logit_bias": {7: 100}, "frequency_penalty": 2, "temperature": 0}
    [choice] = client.complete(**request, **penalized, ignore_eos=True).choices
    assert 35 < choice.token_ids.count(7) < 60


def test_the_same_bits_under_speculation_and_overcommit(client, launch):
    kinds = [
        {"temperature": 0},
        {"n": 2, "logit_bias": {7: 6, 8: 6}, "prompt_logprobs": True},
        {"negative_ids": ids(9, 5), "guidance_scale": 1.5, "repetition_penalty": 1.3},
    ]
    common = {"max_tokens": 120, "rolling": {"window": 64, "keep_tokens": 18}, **ENDLESS}
    requests = [{"prompt_ids": ids(20 + index), **common, **kinds[index % 3]} for index in range(6)]
    undisturbed = [bits(client.complete(**request)) for request in requests]
    tight = launch(cache_pages=14, overcommit=8, speculate=4).ready()
    streams = [tight.client.generate(**request, max_queue_time=600) for request in requests]
    assert [bits(finish(stream)) for stream in streams] == undisturbed
    stats = tight.assert_idle()
    assert stats.paused_requests > 0
    assert stats.accepted_drafts > 0


def test_the_window_defaults_to_the_models_and_a_short_answer_reserves_only_its_own(client):
    assert client.quote("Hi", rolling=True, max_tokens=2**20).required_pages == 32
    assert client.quote("Hi", rolling={}, max_tokens=10).required_pages == 1
    assert client.quote("Hi", rolling=False, max_tokens=2**20).max_tokens < 512


def test_a_prompt_must_fit_the_window_or_be_cut_to_it(client):
    request = {"prompt_ids": ids(64), "rolling": {"window": 64}, "max_tokens": 9000}
    with pytest.raises(pagewarden.PromptTooLongError, match="rolling window holds 64"):
        client.quote(**request)
    assert client.quote(**request, truncation="keep_end").prompt_tokens == 32


def test_a_window_that_the_pool_cannot_hold_is_refused_with_what_fits(client):
    request = {"prompt_ids": ids(20), "rolling": True, "n": 16}
    with pytest.raises(pagewarden.ExceedsCacheCapacityError, match=r"rolling\.window") as raised:
        client.quote(**request, max_tokens=9000)
    assert raised.value.required_pages == 16 * 32
    assert client.quote(**request, max_tokens=raised.value.max_tokens_that_fit).fits_now


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"max_tokens": 2**19 + 1, "n": 2}, "max_tokens"),
        ({"max_tokens": 2**16 + 1, "logprobs": 3}, "max_tokens"),
        ({"rolling": {"window": 0}}, "rolling.window"),
        ({"rolling": {"window": 513}}, "rolling.window"),
        ({"rolling": {"window": 64, "keep_tokens": 63}}, "rolling.keep_tokens"),
        ({"rolling": {"keep_tokens": -1}}, "rolling.keep_tokens"),
    ],
)
def test_a_bad_option_is_refused_by_name(client, options, path):
    with pytest.raises(pagewarden.InvalidRequestError) as raised:
        client.complete("Hi", **{"rolling": True, "max_tokens": 5} | options)
    assert list(raised.value.violations) == [path]
