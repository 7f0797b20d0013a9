"""Converts between text and one checkpoint's token ids."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from pagewarden_engine.api import TokenizerSource
from pagewarden_service.text.chat_template import ChatTemplate, NoChatTemplateError
from pagewarden_service.text.control_tokens import ControlAliases
from pagewarden_service.text.detokenizers import Detokenizer, detokenizer_factory
from pagewarden_service.text.loading import load_tokenizer


class TextCodec:
    """A tokenizer and its chat template. Several threads may use it at once."""

    def __init__(self, source: TokenizerSource) -> None:
        """Raises StartupError."""
        loaded = load_tokenizer(source)
        tokenizer = self._tokenizer = loaded.tokenizer
        known_ids = set(tokenizer.get_vocab().values())
        self.vocab_size: int = max(known_ids) + 1
        self.missing_ids = frozenset(range(self.vocab_size)) - known_ids
        self.eos_ids = loaded.eos_ids
        self._new_detokenizer = detokenizer_factory(tokenizer, self.vocab_size, loaded.origin)

        probe = tokenizer.post_process(tokenizer.encode("", add_special_tokens=False))
        self._added_bos_id: int | None = probe.ids[0] if probe.ids else None
        self.bos_id: int | None = tokenizer.token_to_id(loaded.named_tokens.get("bos_token", ""))

        self._chat: tuple[ChatTemplate, Tokenizer] | None = None
        if loaded.template is not None:
            aliases = ControlAliases(tokenizer)
            template = ChatTemplate(loaded.template, loaded.named_tokens, aliases)
            self._chat = template, aliases.twin_of(tokenizer)

    def encode_prompt(self, text: str) -> list[int]:
        """Control tokens in the text count. BOS is added if the model wants one and it has none."""
        ids = _encode(self._tokenizer, text, add_special_tokens=True)
        if len(ids) > 1 and ids[0] == ids[1] == self._added_bos_id:
            del ids[0]
        return ids

    def encode_chat(self, messages: Sequence[tuple[str, str]]) -> list[int]:
        """Lays out (role, content) pairs and opens the assistant's turn. Content is plain text.

        Raises NoChatTemplateError or ChatRejectedError.
        """
        if self._chat is None:
            raise NoChatTemplateError
        template, tokenizer = self._chat
        return _encode(tokenizer, template.render(messages), add_special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of the ids, without control tokens."""
        text: str = self._tokenizer.decode_batch([list(ids)], skip_special_tokens=True)[0]
        return text

    def to_json(self) -> str:
        """The tokenizer as it is used, in the format of tokenizer.json."""
        text: str = self._tokenizer.to_str()
        return text

    def detokenizer(self, prompt_ids: Sequence[int]) -> Detokenizer:
        """Starts decoding what follows a prompt, a token at a time."""
        return self._new_detokenizer(prompt_ids)


def _encode(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool) -> list[int]:
    # Only the batch calls release the GIL. The fast one also skips the offsets.
    [encoding] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    ids: list[int] = encoding.ids
    return ids
