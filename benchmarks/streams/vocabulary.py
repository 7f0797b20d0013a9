"""The words that both servers send."""

from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WORD_IDS = range(256, 1024)  # the ids below these are single bytes


def word(token: int) -> str:
    return f" w{token}"


def write_tokenizer(folder: Path) -> None:
    """Byte-level, like Llama 3's."""
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = [spelling.pre_tokenize_str(word(token))[0][0] for token in WORD_IDS]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = spelling
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
