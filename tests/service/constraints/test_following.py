"""How the worker follows grammars: which tokens they allow, and at whose cost."""

import json
import os
import signal

import pytest
from tokenizers import Tokenizer

from tests.support.checkpoints import TOKENIZER_SIZE, write_tiny_checkpoint
from tests.support.server import ServerProcess
from tests.support.streams import bits, finish

AMBIGUOUS = {"grammar": "start: e\ne: e e | /[a-z ]/", "logit_bias": {2: -100}, "seed": 1}
MARKERS = {"<think>": TOKENIZER_SIZE, "<é x>": TOKENIZER_SIZE + 1, "é!": TOKENIZER_SIZE + 2}


@pytest.fixture(scope="module")
def own_server(tmp_path_factory, switches):
    folder = write_tiny_checkpoint(tmp_path_factory.mktemp("m"), vocab_size=TOKENIZER_SIZE + 3)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(list(MARKERS))
    tokenizer.save(str(folder / "tokenizer.json"))
    with ServerProcess(folder, **switches.server_options) as server:
        yield server.ready()


@pytest.mark.parametrize(("text", "token"), MARKERS.items())
def test_an_ordinary_added_token_is_the_text_that_it_spells(own_server, text, token):
    for constraint, expected in [
        ({"regex": f"{text}a"}, f"{text}a"),
        ({"choice": [text]}, text),
        ({"grammar": f"start: {json.dumps(text)} // <b>"}, text),
    ]:
        [choice] = own_server.client.complete("Hi", logit_bias={token: 100}, **constraint).choices
        assert (choice.token_ids[0], choice.text) == (token, expected)


@pytest.mark.parametrize("name", ["<think>", f"<[{TOKENIZER_SIZE}]>"])
def test_a_grammar_that_names_a_token_takes_it_for_a_marker(own_server, name):
    bias = {MARKERS["<think>"]: 100}
    grammar = f'start: /.+/ {name} "!"'
    assert (
        own_server.client.complete("Hi", grammar=grammar, logit_bias=bias)
        .text[1:]
        .endswith("<think>!")
    )


def test_others_finish_while_slow_grammars_are_followed(own_server):
    client = own_server.client
    slow = [client.generate("Hi", n=16, max_tokens=400, **AMBIGUOUS) for _ in range(3)]
    for stream in slow:
        next(stream)
    for constraint in ({"ignore_eos": True}, {"regex": "[0-9]{900}"}):
        # In step with the others, it would outlast them.
        [choice] = client.complete("Hi", max_tokens=450, **constraint).choices
        assert len(choice.token_ids) == 450
    assert client.cache_stats().running_requests == 3
    for stream in slow:
        stream.close()
    own_server.assert_idle()


def test_a_grammar_is_replayed_for_a_new_worker(own_server, switches):
    request = {"prompt": "Hi", "regex": "([a-z]+ )+", "logit_bias": {2: -100}, "n": 3, "seed": 2}
    request |= {"max_tokens": 500, "logprobs": 0}
    expected = bits(own_server.client.complete(**request))
    with switches.on("slow"):
        stream = own_server.client.generate(**request)
        read = [next(stream) for _ in range(20)]
        os.kill(own_server.worker_pid, signal.SIGKILL)
    assert bits(finish(stream, *read)) == expected
    assert own_server.client.cache_stats().paused_requests
