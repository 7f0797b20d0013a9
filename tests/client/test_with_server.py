"""Both clients, and the commands, against a real server."""

import json

import pytest

import pagewarden
from pagewarden import FinishReason, LengthLimit
from tests.client.terminal import run

OPTIONS = {"max_tokens": 8, "ignore_eos": True, "seed": 0}
FLAGS = ["--max-tokens=8", "--ignore-eos", "--seed=0"]


@pytest.fixture
def client(server, connect):
    return connect(server.address)


def test_complete_is_the_stream_joined(client):
    with client.generate("Hello there", logprobs=2, **OPTIONS) as stream:
        messages = list(stream)
    assert {message.request_id for message in messages} == {stream.request_id}

    (choice,) = client.complete("Hello there", logprobs=2, **OPTIONS).choices
    assert choice.text == "".join(message.text for message in messages)
    assert choice.token_ids == [token for message in messages for token in message.token_ids]
    assert [(each.token_id, len(each.top)) for each in choice.logprobs] == [
        (token, 2) for token in choice.token_ids
    ]
    assert choice.finish_reason == FinishReason.FINISH_REASON_LENGTH
    assert choice.length_limit == LengthLimit.LENGTH_LIMIT_MAX_TOKENS
    assert (choice.usage.completion_tokens, choice.seed) == (8, 0)
    assert choice.replica_id == client.cache_stats().replica_id != ""


def test_choices_of_a_guided_chat(client):
    chat = [{"role": "user", "content": "Hello"}]
    completion = client.complete(chat=chat, n=3, guidance_scale=2, negative_ids=[5], **OPTIONS)
    found = [(choice.index, len(choice.token_ids)) for choice in completion.choices]
    assert found == [(0, 8), (1, 8), (2, 8)]


def test_a_text_scores_as_its_ids_do(client):
    as_text, as_ids = client.score("Hello", [" there", client.tokenize(" there")]).scores
    assert as_text == as_ids
    assert as_text.logprob < 0
    with pytest.raises(TypeError, match="continuations"):
        client.score("Hello", " there")
    with pytest.raises(TypeError, match="max_tokens"):
        client.score("Hello", [" there"], max_tokens=1)


def test_the_server_names_the_bad_field(client):
    with pytest.raises(pagewarden.InvalidRequestError) as caught:
        client.complete("Hello", top_p=0)
    assert list(caught.value.violations) == ["sampling.top_p"]


def test_a_prompt_that_fills_the_window(client):
    window = client.model_info().context_window
    with pytest.raises(pagewarden.PromptTooLongError) as caught:
        client.complete(prompt_ids=[5] * window)
    assert (caught.value.prompt_tokens, caught.value.context_window) == (window, window)


def test_cancel(client):
    with client.generate("Hello", n=8, max_tokens=400, ignore_eos=True) as stream:
        next(stream)
        outcome = client.cancel(stream.request_id)
        *_, last = stream
    assert outcome.found
    assert last.finish_reason == FinishReason.FINISH_REASON_CANCELLED
    assert not client.cancel(stream.request_id).found


def test_a_quote_matches_the_run(client):
    chat = [{"role": "user", "content": "Hello"}]
    quote = client.quote(chat=chat, priority=3, **OPTIONS)
    (choice,) = client.complete(chat=chat, priority=3, **OPTIONS).choices
    assert quote.prompt_tokens == choice.usage.prompt_tokens == len(client.tokenize(chat=chat))
    assert (quote.max_tokens, quote.fits_now) == (8, True)


def test_tokens_and_back(client):
    assert client.detokenize(client.tokenize("Hello there")) == "Hello there"
    with pytest.raises(pagewarden.InvalidRequestError, match="token_ids"):
        client.detokenize([2**40])


def test_the_quote_command(server):
    result = run(server.address, "quote", "--prompt-ids=5,6,7", "--max-tokens=30")
    lines = [line.split() for line in result.stdout.splitlines()]
    assert ["Required", "pages", "3"] in lines
    assert result.stdout.endswith("It would start now.\n")


def test_chat_survives_a_full_window(server):
    turns = f"Hello\n{'a b ' * 5000}\nAgain\n".encode()
    result = run(server.address, "chat", "--json", *FLAGS, stdin=turns)
    messages = [json.loads(line) for line in result.stdout.splitlines()]
    first, second = (each["usage"]["prompt_tokens"] for each in messages if "usage" in each)
    assert first < second
    assert json.loads(result.stderr)["error"]["reason"] == "PROMPT_TOO_LONG"
    assert result.returncode == 1


def test_health(client):
    assert client.health()
    assert client.health("liveness")


def test_the_generate_command_prints_the_answer(server):
    with pagewarden.Client(server.address) as client:
        text = client.complete(chat=[{"role": "user", "content": "Hello"}], **OPTIONS).text
    result = run(server.address, "generate", "Hello", *FLAGS)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == text.removesuffix("\n") + "\n"


def test_the_generate_command_prints_json_lines(server):
    result = run(server.address, "generate", "Hello", "--json", "--logprobs=1", *FLAGS)
    messages = [json.loads(line) for line in result.stdout.splitlines()]
    assert sum(len(message["logprobs"]) for message in messages) == 8
    assert messages[-1]["finish_reason"] == "FINISH_REASON_LENGTH"


def test_the_generate_command_reports_a_refusal(server):
    result = run(server.address, "generate", "Hello", "--top-p=2", "--json")
    error = json.loads(result.stderr)["error"]
    assert (result.returncode, result.stdout) == (1, "")
    assert (error["reason"], list(error["violations"])) == ("INVALID_REQUEST", ["sampling.top_p"])


def test_the_generate_command_rolls(server):
    flags = ["--prompt-ids=5", "--window=4", "--keep-tokens=2", "--json"]
    result = run(server.address, "generate", *flags, *FLAGS)
    assert json.loads(result.stdout.splitlines()[-1])["usage"]["rolls"] == 5


def test_the_score_command(server):
    result = run(server.address, "score", "Hello", "-c", "Hi", "-c", "No")
    scores = server.client.score(None, ["Hi", "No"], chat=[{"role": "user", "content": "Hello"}])
    rows = [line.split() for line in result.stdout.splitlines()[1:]]
    assert [(row[0], row[-1]) for row in rows] == [
        (f"{each.logprob:.3f}", text)
        for each, text in zip(scores.scores, ["Hi", "No"], strict=True)
    ]


def test_the_stats_command(server):
    ledger = json.loads(run(server.address, "stats", "--json").stdout)
    assert (
        ledger["free_pages"] + ledger["cached_pages"] + ledger["used_pages"]
        == ledger["total_pages"]
        > 0
    )


def test_the_cancel_command_fails_when_nothing_is_found(server):
    result = run(server.address, "cancel", "nobody")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == "Error: No live request has the id 'nobody'.\n"
    result = run(server.address, "cancel", "nobody", "--json")
    assert (result.returncode, json.loads(result.stdout)["found"]) == (1, False)


def test_the_health_command(server):
    result = run(server.address, "health")
    assert (result.returncode, result.stdout) == (0, "SERVING\n")
