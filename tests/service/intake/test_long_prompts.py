"""Truncation, and the log-probabilities of a prompt. The window is 512 tokens."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM

import pagewarden
from tests.support.checkpoints import write_tiny_checkpoint
from tests.support.streams import bits, finish, ids

BOS = 1
SYSTEM = {"role": "system", "content": "Be brief."}


def as_read(client, **request):
    """The ids that the model was given, but for the first, and the usage."""
    completion = client.complete(**request, prompt_logprobs=True)
    return [entry.token_id for entry in completion.prompt_logprobs], completion.choices[0].usage


@pytest.mark.parametrize("length", [499, 500, 501, 5000])
@pytest.mark.parametrize("start", [[], [BOS]])
def test_keep_end_cuts_to_the_window_less_max_tokens_and_keeps_bos(client, length, start):
    prompt = start + ids(length - len(start))
    expected = prompt if length <= 500 else start + prompt[len(start) - 500 :]
    request = {"max_tokens": 12, "seed": 1, "logprobs": 0}
    cut = client.complete(prompt_ids=prompt, truncation="keep_end", **request)
    assert bits(cut) == bits(client.complete(prompt_ids=expected, **request))
    usage = cut.choices[0].usage
    assert (usage.prompt_tokens, usage.truncated_tokens) == (len(expected), length - len(expected))


def test_with_max_tokens_unset_half_the_window_is_left_and_a_negative_prompt_is_cut_too(client):
    guided = {"negative_ids": ids(900), "guidance_scale": 2}
    quote = client.quote(prompt_ids=ids(600), truncation="keep_end", **guided)
    assert (quote.prompt_tokens, quote.max_tokens, quote.required_pages) == (256, 256, 64)


@pytest.mark.parametrize(("length", "kept"), [(315, 315), (448, 448), (449, 256)])
def test_with_max_tokens_unset_a_prompt_that_leaves_a_fair_answer_is_not_cut(client, length, kept):
    quote = client.quote(prompt_ids=ids(length), truncation="keep_end")
    assert (quote.prompt_tokens, quote.max_tokens) == (kept, 512 - kept)


def test_truncation_leaves_room_for_min_tokens(client):
    quote = client.quote(prompt_ids=ids(400), truncation="keep_end", min_tokens=300)
    assert (quote.prompt_tokens, quote.max_tokens) == (212, 300)


def test_a_foreign_id_is_refused_even_where_it_would_be_dropped(client):
    with pytest.raises(pagewarden.InvalidRequestError, match="prompt_ids"):
        client.quote(prompt_ids=[-5, *ids(600)], truncation="keep_end")


def test_the_max_tokens_that_fit_allow_for_the_prompt_being_cut_less(client):
    request = {"prompt_ids": ids(900), "truncation": "keep_end", "n": 16}
    with pytest.raises(pagewarden.ExceedsCacheCapacityError) as raised:
        client.quote(**request, max_tokens=400)
    fits = raised.value.max_tokens_that_fit
    assert client.quote(**request, max_tokens=fits).fits_now
    with pytest.raises(pagewarden.ExceedsCacheCapacityError):
        client.quote(**request, max_tokens=fits + 1)


def turn(index):
    question = {"role": "user", "content": f"Question {index}?"}
    return [question, {"role": "assistant", "content": "An answer. " * (index % 3)}]


@pytest.mark.parametrize("max_tokens", [1, 150, 300, 400, 440])
def test_drop_oldest_turns_keeps_the_system_message_and_all_whole_turns_that_fit(
    client, max_tokens
):
    def chat_from(first):
        return [SYSTEM, *(message for index in range(first, 40) for message in turn(index))][:-1]

    candidates = (client.tokenize(chat=chat_from(first)) for first in range(40))
    expected = next(each for each in candidates if len(each) <= 512 - max_tokens)
    request = {
        "chat": chat_from(0),
        "truncation": "drop_oldest_turns",
        "stop_token_ids": range(320),
    }
    read, usage = as_read(client, **request, max_tokens=max_tokens)
    assert read == expected[1:]
    assert usage.truncated_tokens == len(client.tokenize(chat=chat_from(0))) - len(expected)


@pytest.mark.parametrize("system", ["Be brief.", "x" * 200])
def test_a_chat_that_is_cut_in_steps_computes_at_most_twice_its_new_tokens(client, system):
    chat, computed, before = [{"role": "system", "content": system}], 0, []
    request = {"truncation": "drop_oldest_turns_in_steps", "max_tokens": 8, "cache_salt": system}
    for index in range(40):
        question, answer = turn(index)
        usage = client.complete(chat=[*chat, question], **request).usage
        computed += usage.prompt_tokens - usage.cached_tokens
        before.append(usage.truncated_tokens)
        chat += [question, answer]
    whole = usage.prompt_tokens + usage.truncated_tokens
    print(f"{computed} tokens were computed, and {whole} were new")
    assert whole > 2 * 512
    assert computed <= 2 * whole

    # The cut only ever moves on, and what stays is the system message and whole turns.
    assert before == sorted(before)
    read, _ = as_read(client, chat=chat[:-1], **request)
    endings = (client.tokenize(chat=[chat[0], *chat[first:-1]]) for first in range(79, 0, -2))
    assert any(read == each[1:] for each in endings)
    assert len(read) < 512 - 8


@pytest.mark.parametrize("truncation", ["drop_oldest_turns", "drop_oldest_turns_in_steps"])
@pytest.mark.parametrize("call_id", ["a", ""])
def test_a_cut_never_parts_a_call_from_its_result(client, truncation, call_id):
    first_turn = [
        {"role": "user", "content": "x" * 450},
        {"role": "assistant", "tool_calls": [{"id": "a", "name": "f"}]},
        {"role": "user", "content": "Hurry."},
        {"role": "tool", "tool_call_id": call_id, "content": "17"},
        {"role": "assistant", "content": "It is 17."},
    ]
    last_turn = turn(0)[:1]
    quote = client.quote(chat=first_turn + last_turn, truncation=truncation, max_tokens=50)
    assert quote.prompt_tokens == len(client.tokenize(chat=last_turn))


@pytest.mark.parametrize(("length", "max_tokens"), [(280, None), (470, None), (280, 400)])
def test_a_last_turn_that_fits_the_window_runs(client, length, max_tokens):
    chat = [SYSTEM, {"role": "user", "content": "x" * length}]
    request = {"truncation": "drop_oldest_turns", "max_tokens": max_tokens, "ignore_eos": True}
    [choice] = client.complete(chat=chat, **request).choices
    assert choice.usage.prompt_tokens == len(client.tokenize(chat=chat))
    assert choice.usage.prompt_tokens + len(choice.token_ids) == 512


@pytest.mark.parametrize(
    ("request_", "advice"),
    [
        ({"prompt": "x" * 600}, ["KEEP_END"]),
        ({"chat": [each for index in range(40) for each in turn(index)]}, ["DROP_OLDEST_TURNS"]),
        ({"chat": [{"role": "user", "content": "x" * 600}]}, []),
        (
            {
                "chat": [{"role": "user", "content": "x" * 600}] * 2,
                "truncation": "drop_oldest_turns",
            },
            [],
        ),
    ],
)
def test_a_long_prompt_is_advised_only_a_truncation_that_suits_it(client, request_, advice):
    with pytest.raises(pagewarden.PromptTooLongError) as raised:
        client.quote(**request_)
    assert re.findall(r"TRUNCATION_(\w+)", raised.value.message) == advice
    for truncation in advice:
        assert client.quote(**request_, truncation=truncation.lower()).fits_now


def test_a_last_turn_that_does_not_fit_is_refused(client):
    chat = [SYSTEM, *turn(1), {"role": "user", "content": "x " * 300}]
    with pytest.raises(pagewarden.PromptTooLongError, match="last turn") as raised:
        client.complete(chat=chat, truncation="drop_oldest_turns", max_tokens=300)
    assert raised.value.prompt_tokens == len(client.tokenize(chat=[SYSTEM, chat[-1]]))


def test_prompt_logprobs_come_once_match_transformers_and_take_no_hits(client, tiny_model):
    prompt = ids(300, 33)
    client.complete(prompt_ids=prompt, max_tokens=1)
    stream = client.generate(prompt_ids=prompt, max_tokens=3, n=2, logprobs=2, prompt_logprobs=True)
    first, *others = stream
    assert (first.index, len(first.prompt_logprobs)) == (0, 299)
    assert not any(message.prompt_logprobs or message.usage.cached_tokens for message in others)

    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    for entry, token, row in zip(first.prompt_logprobs, prompt[1:], expected, strict=True):
        assert (entry.token_id, len(entry.top)) == (token, 2)
        assert entry.logprob == pytest.approx(row[token].item(), abs=0.05)
        assert entry.top[0].logprob == pytest.approx(row.max().item(), abs=0.05)


def test_scoring_an_answer_gives_the_bits_that_generating_it_did(client):
    [answer] = client.complete(prompt_ids=[9], max_tokens=90, logprobs=3, ignore_eos=True).choices
    request = {"max_tokens": 1, "logprobs": 3, "prompt_logprobs": True}
    scored = client.complete(prompt_ids=[9, *answer.token_ids], **request)
    assert scored.prompt_logprobs == answer.logprobs
    assert client.complete(prompt_ids=[9], **request).prompt_logprobs == []


def test_the_scores_of_a_long_prompt_take_several_messages(launch, tmp_path):
    model = write_tiny_checkpoint(tmp_path, max_position_embeddings=8192)
    client = launch(model).ready().client
    stream = client.generate(prompt_ids=ids(8191), logprobs=20, prompt_logprobs=True)
    messages = list(stream)
    assert max(message.ByteSize() for message in messages) <= 2**20
    assert [entry.token_id for entry in finish(stream, *messages).prompt_logprobs] == ids(8191)[1:]
