"""A program written against the release. It prints what it was told, as JSON.

Its argument is the address of a server of the tiny model, with 32 pages and the key in KEY.
"""

import asyncio
import json
import sys

import pagewarden
from pagewarden import FinishReason, LengthLimit

KEY = "k7Qw2xVb9LmZp4Rt8NcYd3Hf6JsGa1Ue"
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
EVERY_SAMPLING_OPTION = {
    "n": 2,
    "temperature": 0.8,
    "top_p": 0.9,
    "top_k": 40,
    "min_p": 0.01,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "logit_bias": {5: -100},
    "stop": ["never said"],
    "stop_token_ids": [5],
    "min_tokens": 1,
    "guidance_scale": 1.5,
    "negative_prompt": "Hello",
    "logprobs": 2,
    "max_queue_time": 5,
    "cache_salt": "salt",
    "priority": 1,
}


def answers(client):
    whole = client.complete(
        chat=CHAT, request_id="mine", max_tokens=4, ignore_eos=True, seed=7, **EVERY_SAMPLING_OPTION
    )
    assert whole.request_id == "mine"
    assert [choice.index for choice in whole.choices] == [0, 1]
    for choice in whole.choices:
        assert choice.finish_reason == FinishReason.FINISH_REASON_LENGTH
        assert choice.length_limit == LengthLimit.LENGTH_LIMIT_MAX_TOKENS
        assert choice.usage.completion_tokens == len(choice.token_ids) == 4
        assert choice.usage.prompt_tokens == len(client.tokenize(chat=CHAT))
        assert [len(entry.top) for entry in choice.logprobs] == [2] * 4

    ids = client.tokenize("Hello there, world!")
    assert client.detokenize(ids) == "Hello there, world!"
    scored = client.complete(prompt_ids=ids, max_tokens=1, prompt_logprobs=True)
    assert [entry.token_id for entry in scored.prompt_logprobs] == ids[1:]
    return [choice.token_ids for choice in whole.choices]


def constrained(client):
    def text(**constraint):
        return client.complete("Hello", max_tokens=30, temperature=0, **constraint).text

    assert text(choice=["yes", "no"]) in ("yes", "no")
    assert text(regex="[0-9]{3}").isdigit()
    assert text(grammar='start: "ab"') == "ab"
    assert json.loads(text(json_schema={"enum": ["x"]})) == "x"


def readings(client):
    assert client.health()
    assert client.health("liveness")
    assert client.model_info().context_window == 512
    assert client.cache_stats().total_pages == 32
    assert not client.cancel("nobody").found
    quote = client.quote(prompt_ids=[7] * 600, max_tokens=300, truncation="keep_end")
    assert quote.prompt_tokens == 212


def refusal(client, kind, **request):
    try:
        client.complete(**request)
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


def refusals(client, address):
    error = refusal(client, pagewarden.InvalidRequestError, prompt="Hello", top_p=2)
    assert list(error.violations) == ["sampling.top_p"]
    error = refusal(client, pagewarden.PromptTooLongError, prompt_ids=[7] * 600)
    assert (error.prompt_tokens, error.context_window) == (600, 512)
    too_big = {"prompt_ids": [7], "max_tokens": 400, "n": 2}
    error = refusal(client, pagewarden.ExceedsCacheCapacityError, **too_big)
    assert (error.required_pages, error.total_pages, error.sequences) == (52, 32, 2)
    assert error.max_tokens_that_fit == 255
    with pagewarden.Client(address) as stranger:
        refusal(stranger, pagewarden.UnauthenticatedError, prompt="Hello")


async def streamed(address):
    async with (
        pagewarden.AsyncClient([address], api_key=KEY) as client,
        client.generate("Hello", max_tokens=6, temperature=0, ignore_eos=True) as stream,
    ):
        return [token async for message in stream for token in message.token_ids]


def main(address):
    with pagewarden.Client(address, api_key=KEY) as client:
        sampled = answers(client)
        constrained(client)
        readings(client)
        refusals(client, address)
    greedy = asyncio.run(streamed(address))
    json.dump({"client": pagewarden.__file__, "sampled": sampled, "greedy": greedy}, sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1])
