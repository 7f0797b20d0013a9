"""A tokenizer for each format, and a reply's grammar and parser without a server around them."""

import functools
import json
import re
from dataclasses import replace
from typing import NamedTuple

from tokenizers import AddedToken

from pagewarden_engine.api import Grammars, TemplateSource, TokenizerSource, Vocabulary
from pagewarden_service.constraints.checker import write_reply
from pagewarden_service.constraints.compiler import Constraint, Parameters, Refusal
from pagewarden_service.intake.replies import ReplyOptions, grammar_for
from pagewarden_service.text.codec import TextCodec
from pagewarden_service.text.formats.layout import Calling, Layout
from pagewarden_service.text.formats.model_formats import ModelFormats, Stage
from pagewarden_service.text.formats.parser import ReplyParser
from pagewarden_service.text.reply_stream import ReplyStream
from pagewarden_service.text.stream import StopStrings
from tests.support.tokenizers import byte_level_tokenizer

EOS = 2
_TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
_MISTRAL = ["[TOOL_CALLS]", "[THINK]", "[/THINK]"]
# The tool format, and the tokens of its models.
KINDS = {
    "hermes": ("hermes", _TAGS),
    "hermes in text": ("hermes", _TAGS[2:]),
    "qwen-xml": ("qwen-xml", [*_TAGS, "\n\n"]),
    "llama3": ("llama3", ["<|python_tag|>"]),
    "mistral": ("mistral", [*_MISTRAL, "[ARGS]", "[CALL_ID]"]),
    "mistral list": ("mistral", _MISTRAL),
    "gemma4": ("gemma4", ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"]),
    "harmony": ("harmony", ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]),
}


class Parts(NamedTuple):
    reasoning: str = ""
    text: str = ""
    calls: tuple = ()  # of a name and the text of its arguments

    @property
    def parsed(self):
        return self._replace(calls=[(name, json.loads(text)) for name, text in self.calls])


def joined(all_news):
    calls = {}
    for piece in (piece for news in all_news for piece in news.calls):
        assert bool(piece.name) != (piece.index in calls)
        name, arguments = calls.get(piece.index, (piece.name, ""))
        calls[piece.index] = name, arguments + piece.arguments
    reasoning, text = ("".join(getattr(n, part) for n in all_news) for part in Parts._fields[:2])
    return Parts(reasoning, text, tuple(calls.values()))


class Model:
    def __init__(self, template, markers, tool_format="auto"):
        tokenizer = byte_level_tokenizer()
        # As in the real tokenizers, plain tags are not marked special.
        tokenizer.add_tokens(
            [
                AddedToken(m, special=m.strip() not in (*_TAGS, ""), normalized=False)
                for m in markers
            ]
        )
        named = {"bos_token": "<s>", "eos_token": "</s>"}
        source = TokenizerSource(
            tokenizer.to_str(), "", named, "", {}, TemplateSource(template, "")
        )
        self.codec = TextCodec(source)
        self.formats = ModelFormats(self.codec, frozenset({EOS}), tool_format)
        self.marker_ids = frozenset(self.formats.tokens.signs)
        self.grammars = Grammars(Vocabulary(self.codec.to_json(), (EOS,), self.marker_ids))

    def ids(self, output):
        """What stands «so» is spelled out as text, even if it is a marker's spelling."""
        pieces = re.split("«(.*?)»", output, flags=re.DOTALL)
        return [
            token
            for index, piece in enumerate(pieces)
            for part in (piece if index % 2 else [piece])
            for token in self.codec.encode_prompt(part)
        ]


@functools.cache
def model_of(kind):
    tool_format, markers = KINDS[kind]
    return Model("".join(markers), markers, tool_format)


class Reply:
    """Raises ValueError if a schema is refused."""

    def __init__(self, model, tools, *, strict=True, stage=Stage.START, answer=None, **calling):
        self.model = model
        calling = Calling(**{"offered": tuple(tools), "allowed": tuple(tools)} | calling)
        schemas = [Parameters(n, json.dumps(tools[n]), strict) for n in calling.allowed]
        constraint = answer and Constraint("json_schema", (json.dumps(answer),))
        layout = Layout(model.formats, stage, calling, bool(answer))
        options = ReplyOptions(calling, tuple(schemas), 0, False)
        compiled = write_reply(grammar_for(options, layout, constraint))
        if isinstance(compiled, Refusal):
            raise ValueError(f"{compiled.path} {compiled.rule}")
        starts = dict(zip(calling.allowed, compiled.json_starts, strict=False))
        self.layout = replace(layout, json_starts=starts)
        self._start = model.grammars.factory_for(compiled.grammar)(compiled.grammar)
        assert not self._start.is_error(), self._start.get_error()
        assert not self._start.get_grammar_warnings()

    def allows(self, output):
        matcher = self._start.deep_copy()
        return matcher.consume_tokens(self.model.ids(output)) and matcher.is_accepting()

    def stream(self, ids):
        stream = ReplyStream(self.model.codec, None, StopStrings(()), self.layout)
        text = "".join(map(stream.push, ids)) + stream.flush()
        return joined([stream.take_others()])._replace(text=text)

    def read(self, output):
        """Its parts, which must be the same wherever it is cut."""
        assert self.allows(output)
        return self.read_ids(self.model.ids(output)).parsed

    def read_ids(self, ids):
        detokenizer, signs = self.model.codec.detokenizer(None), self.model.formats.tokens.signs
        seen = "".join(signs.get(token) or detokenizer.push(token) for token in ids)
        whole = self._parse([seen])
        assert self.stream(ids) == self._parse(seen) == whole
        for cut in range(1, len(seen)):
            assert self._parse([seen[:cut], seen[cut:]]) == whole
        return whole

    def _parse(self, pieces):
        parser = ReplyParser(self.layout)
        return joined([*map(parser.push, pieces), parser.push("", is_last=True)])

    def random_ids(self, random, most=400):
        """What a model that draws by chance would write. None if it does not end in time."""
        matcher, ids = self._start.deep_copy(), []
        marks = {*self.model.marker_ids, EOS, *self.model.ids('«"]},:\n\\</ 1»')}
        ending = self.model.ids("\n</parameter>\n")
        while len(ids) < most:
            bias = matcher.compute_logit_bias()
            assert not matcher.is_error(), (ids, matcher.get_error())
            allowed = [token for token, byte in enumerate(bias) if byte]
            likely = sorted(marks.intersection(allowed))
            drawn = [random.choice(likely if likely and random.random() < 0.5 else allowed)]
            if random.random() < 0.2 and matcher.validate_tokens(ending) == len(ending):
                drawn = ending
            if drawn == [EOS]:
                return ids
            matcher.consume_tokens(drawn)
            ids += drawn
        return None
