"""Where a request's affinity comes from."""

import hashlib

import pytest

from tests.client.scripted import piece
from tests.gateway.harness import CHAT, COMPLETIONS, RESPONSES

HEADER = "pagewarden-affinity"
OPENING = "user\0Hello\0"


@pytest.mark.parametrize(
    ("path", "header", "fields", "hashed"),
    [
        (CHAT, "café", {"prompt_cache_key": "key"}, "café"),
        (CHAT, None, {"prompt_cache_key": "key"}, "key"),
        (COMPLETIONS, None, {"prompt_cache_key": "key"}, "key"),
        (CHAT, None, {}, OPENING),
        (CHAT, None, {"prompt_cache_key": 7}, OPENING),
        (RESPONSES, None, {"prompt_cache_key": ""}, OPENING),
        (CHAT, "", {"prompt_cache_key": "key"}, None),
        (CHAT, None, {"cache_prompt": False}, None),
        (COMPLETIONS, None, {}, None),
    ],
)
def test_the_header_then_the_cache_key_then_the_opening(
    front, script, path, header, fields, hashed
):
    script.messages = [piece("a", last=True)]
    assert front.post(
        path, {} if header is None else {HEADER: header.encode()}, **fields
    ).is_success
    expected = hashed and hashlib.sha256(hashed.encode()).hexdigest()[:32]
    assert script.headers[-1].get(HEADER) == expected
