"""Converts between text and one checkpoint's token ids."""

from collections.abc import Sequence
from functools import cached_property

from pagewarden_engine.api import TokenizerSource
from pagewarden_service.text.chat_template import ChatTemplate, NoChatTemplateError
from pagewarden_service.text.chat_tokenizer import NO_CHARACTER, ChatTokenizer, possible_markers
from pagewarden_service.text.conversation import Conversation
from pagewarden_service.text.detokenizers import Detokenizer, decoder_for
from pagewarden_service.text.loading import encode, load_tokenizer


class TextCodec:
    """A tokenizer and its chat template. Several threads may use it at once."""

    def __init__(self, source: TokenizerSource) -> None:
        """Raises StartupError."""
        loaded = load_tokenizer(source)
        tokenizer = self._tokenizer = loaded.tokenizer
        self.vocab_size = loaded.vocab_size
        self.missing_ids = loaded.missing_ids
        self.eos_ids = loaded.eos_ids
        self.control_tokens = loaded.control_tokens
        self.added_ids = {token.content: token_id for token_id, token in loaded.added.items()}
        self._decoder = decoder_for(loaded)

        probe = tokenizer.post_process(tokenizer.encode("", add_special_tokens=False))
        self._added_bos_id: int | None = probe.ids[0] if probe.ids else None
        self.bos_id: int | None = tokenizer.token_to_id(loaded.named_tokens.get("bos_token", ""))

        self._chat: tuple[ChatTemplate, ChatTokenizer] | None = None
        if source.template is not None:
            template = ChatTemplate(source.template, loaded.named_tokens, possible_markers(loaded))
            self._chat = template, ChatTokenizer(loaded, template.markers.aliases)

    @property
    def template(self) -> ChatTemplate | None:
        return self._chat[0] if self._chat else None

    def encode_prompt(self, text: str) -> list[int]:
        """Control tokens in the text count. BOS is added if the model wants one and it has none."""
        ids = encode(self._tokenizer, text, add_special_tokens=True)
        if len(ids) > 1 and ids[0] == ids[1] == self._added_bos_id:
            del ids[0]
        return ids

    def encode_continuation(self, text: str) -> list[int]:
        """Like a prompt, with nothing put before or after it."""
        lead, lead_tokens = self._lead
        return self._encode_bare(lead + text)[lead_tokens:]

    def encode_chat(self, conversation: Conversation) -> list[int]:
        """Lays it out, up to where the model goes on.

        Raises NoChatTemplateError or ChatRejectedError.
        """
        if self._chat is None:
            raise NoChatTemplateError
        template, tokenizer = self._chat
        return tokenizer.encode(template.render(conversation))

    def decode(self, ids: Sequence[int]) -> str:
        """The text of the ids, without control tokens."""
        return self._decoder.decode(ids)

    def spell(self, token_id: int) -> bytes:
        """Its bytes in the middle of a text, or a control token's own spelling."""
        control = self.control_tokens.get(token_id)
        return self._decoder.spell(token_id) if control is None else control.encode()

    def to_json(self) -> str:
        """The tokenizer as it is used, in the format of tokenizer.json."""
        text: str = self._tokenizer.to_str()
        return text

    def detokenizer(self, prompt_ids: Sequence[int] | None) -> Detokenizer:
        """Starts decoding what follows a prompt, a token at a time.

        With None, the text is the tokens' own bytes, as a grammar reads them.
        """
        return self._decoder.start(prompt_ids)

    @cached_property
    def _lead(self) -> tuple[str, int]:
        """Text that joins no token, and its tokens. It takes the space that SentencePiece adds."""
        ids = self._encode_bare(NO_CHARACTER)
        adds_space = self._encode_bare(NO_CHARACTER + "a") != ids + self._encode_bare("a")
        return (NO_CHARACTER, len(ids)) if adds_space else ("", 0)

    def _encode_bare(self, text: str) -> list[int]:
        return encode(self._tokenizer, text, add_special_tokens=False)
