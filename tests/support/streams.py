"""Reading streams in tests."""

from pagewarden._completion import gather


def finish(stream, *already_read):
    return gather(stream.request_id, [*already_read, *stream])


def bits(completion):
    """All that must be identical between two runs of a seeded request."""
    return [
        (choice.text, choice.token_ids, [entry.SerializeToString() for entry in choice.logprobs])
        for choice in completion.choices
    ] + [entry.SerializeToString() for entry in completion.prompt_logprobs]


def ids(count, start=0):
    """Ordinary token ids of the tiny model. Different starts share no prefix."""
    return [3 + (start + 7 * index) % 311 for index in range(count)]
