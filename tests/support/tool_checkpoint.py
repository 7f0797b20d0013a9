"""The tiny checkpoint, with the markers and the template of a model that reasons and calls."""

from tokenizers import AddedToken, Tokenizer

from tests.support.checkpoints import CHAT_TEMPLATE, TOKENIZER_SIZE, write_tiny_checkpoint

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
THINK, END_THINK, CALL, END_CALL = range(TOKENIZER_SIZE, TOKENIZER_SIZE + 4)
TEMPLATE = (
    '{% if tools %}<tool_call>{"name": {{ tools[0].function.name }}</tool_call>{% endif %}'
    + CHAT_TEMPLATE
    + "{% if enable_thinking %}<think>{% elif enable_thinking is false %}<think></think>{% endif %}"
)


def write_tool_checkpoint(folder):
    folder = write_tiny_checkpoint(folder, vocab_size=END_CALL + 1)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder
