"""Small tokenizers of both kinds, and chat templates in the styles of the common families."""

import json

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from pagewarden_engine.checkpoint.tokenizer_files import read_tokenizer_files
from pagewarden_service.text.codec import TextCodec
from pagewarden_service.text.conversation import Conversation, Message

TEMPLATES = {
    "chatml": (
        "{% for m in messages %}"
        "{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
        "{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    "llama2": (
        "{% set ns = namespace(system='') %}"
        "{% for m in messages %}"
        "{% if m.role == 'system' %}"
        "{% set ns.system = '<<SYS>>\\n' + m.content + '\\n<</SYS>>\\n\\n' %}"
        "{% elif m.role == 'user' %}"
        "{{ bos_token + '[INST] ' + (ns.system + m.content).strip() + ' [/INST]' }}"
        "{% set ns.system = '' %}"
        "{% elif m.role == 'assistant' %}"
        "{{ ' ' + m.content.strip() + ' ' + eos_token }}"
        "{% else %}"
        "{{ raise_exception('Unknown role: ' + m.role) }}"
        "{% endif %}"
        "{% endfor %}"
    ),
    "llama3": """{{- bos_token }}
{%- for m in messages %}
    {{- '<|start_header_id|>' ~ m['role'] ~ '<|end_header_id|>\\n\\n' }}
    {%- if loop.first and tools is none %}
        {{- 'Year: ' + strftime_now('%Y') + '\\n' }}
    {%- endif %}
    {{- m['content'] | trim }}<|eot_id|>
{%- endfor %}
{{- '<|start_header_id|>assistant<|end_header_id|>\\n\\n' if add_generation_prompt }}""",
    "mistral": (
        "{{ bos_token }}"
        "{% for m in messages | rejectattr('role', 'equalto', 'system') %}"
        "{% if (m.role == 'user') != (loop.index is odd) %}"
        "{{ raise_exception('Turns must alternate.') }}"
        "{% endif %}"
        "{% if m.role == 'user' %}[INST] {{ m.content }}[/INST]{% continue %}{% endif %}"
        "{% generation %} {{ m.content | trim }}{{ eos_token }}{% endgeneration %}"
        "{% endfor %}"
    ),
    "gemma": """{{ bos_token }}
{%- for m in messages %}
  {% set speaker = 'model' if m.role == 'assistant' else m.role %}
{{ '<start_of_turn>{}\\n{}<end_of_turn>'.format(speaker, m.content | trim) }}
{% endfor %}
{% if add_generation_prompt %}
<start_of_turn>model
{% endif %}""",
    "llama3.1": """{{- bos_token }}
{%- if not date_string is defined %}
    {%- set date_string = strftime_now('%Y') if strftime_now is defined else 'unknown' %}
{%- endif %}
{%- if messages[0]['role'] == 'system' %}
    {%- set preamble = messages[0]['content'] | trim %}
    {%- set messages = messages[1:] %}
{%- endif %}
{{- '<|start_header_id|>system<|end_header_id|>\\n\\nDate: ' + date_string + '\\n' }}
{%- if builtin_tools is defined or tools is not none %}Tools: {{ tools | tojson }}{% endif %}
{{- preamble | default('') }}<|eot_id|>
{%- for m in messages if not (m.role == 'ipython' or 'tool_calls' in m) %}
    {{- '<|start_header_id|>' + m.role + '<|end_header_id|>\\n\\n' + m.content | trim }}<|eot_id|>
{%- endfor %}
{{- '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}""",
    "qwen3": """{%- set ns = namespace(last_question=-1) %}
{%- for m in messages[::-1] %}
    {%- if m.role == 'user' and not m.content.startswith('<result>') %}
        {%- set ns.last_question = messages | length - 1 - loop.index0 %}
        {%- break %}
    {%- endif %}
{%- endfor %}
{%- for m in messages %}
    {%- set text = m.content if m.content is string else '' %}
    {%- if m.role == 'assistant' and loop.index0 < ns.last_question and not m.tool_calls %}
        {%- set text = text.split('<думай>')[-1].lstrip('\\n') %}
    {%- endif %}
    {{- '<|im_start|>' + m.role + '\\n' + text + '<|im_end|>' + '\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n' }}
{%- if enable_thinking is defined and enable_thinking is false %}No thoughts.{% endif %}""",
    "phi": (
        "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content + '<|end|>' }}{% endfor %}"
        "<|assistant|>"
    ),
    "deepseek": (
        "{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'system' %}{{ m.content }}"
        "{% elif m.role == 'user' %}{{ '<\uff5cUser\uff5c>' + m.content }}"
        "{% else %}<\uff5cAssistant\uff5c>{{ m.content.split('</think>')[-1] }}{{ eos_token }}"
        "{% endif %}{% endfor %}<\uff5cAssistant\uff5c><think>\n"
    ),
}

# The markers of those templates, beyond BOS and EOS. Some swallow the spaces beside them.
TEMPLATE_TOKENS = [
    *(
        AddedToken(spelling, special=True)
        for spelling in (
            *("<|im_start|>", "<|im_end|>", "<start_of_turn>", "<end_of_turn>"),
            *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "[INST]", "[/INST]"),
        )
    ),
    *(
        AddedToken(f"<|{role}|>", special=True, rstrip=True)
        for role in ("system", "user", "assistant")
    ),
    AddedToken("<|end|>", special=True, lstrip=True, rstrip=True),
    *(
        AddedToken(spelling, special=False, normalized=False)
        for spelling in ("<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>", "<think>", "</think>")
    ),
]

_CORPUS = [
    "The capital of France is Paris, and the answer to the question is in the other text.",
    "the user and the assistant talk; the system listens [INST] [/INST] <<SYS>> <|> 0123456789",
    "naïve café, привет мир, привет, 你好世界 你好, مرحبا 🙂🙂 \ufffd",
    # Merges then lead to the spellings of BOS and EOS, as they can in a real vocabulary.
    "a</s>b</s>c</s>d<s>e<s>f<s>",
]


def byte_level_tokenizer():
    """Adds no BOS. Some of its tokens hold part of a character."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return tokenizer


def sentencepiece_tokenizer(prepend_scheme="first", size=448):
    """Laid out like Llama 2's: <unk>, <s>, </s>, the 256 bytes, then the pieces. Adds BOS."""
    special = ["<unk>", "<s>", "</s>"]
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=special + [f"<0x{byte:02X}>" for byte in range(256)],
        show_progress=False,
    )
    # A small vocabulary has room for few characters. The rest fall back to bytes.
    learner.train_from_iterator(_CORPUS if size >= 400 else _CORPUS[:1], trainer)
    learned = json.loads(learner.to_str())["model"]

    merges = [tuple(merge) for merge in learned["merges"]]
    tokenizer = Tokenizer(
        models.BPE(learned["vocab"], merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    tokenizer.add_special_tokens(special)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if prepend_scheme != "never":
        steps.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def older_sentencepiece_tokenizer():
    """Prepends a space in its normalizer, and so after every control token, as Llama 2's does."""
    tokenizer = sentencepiece_tokenizer()
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    return tokenizer


def write_tokenizer(folder, tokenizer, **config):
    """Replaces the folder's tokenizer files. The keywords go into tokenizer_config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    for stale in ("chat_template.jinja", "special_tokens_map.json"):
        (folder / stale).unlink(missing_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    defaults = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "unk_token": "<unk>",
        "bos_token": "<s>",
        "eos_token": "</s>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(defaults | config))
    return folder


def write_sentencepiece_tokenizer(folder):
    """Gives a checkpoint a Llama 2 style tokenizer and template: 320 ids, BOS 1 and EOS 2."""
    return write_tokenizer(
        folder,
        sentencepiece_tokenizer(size=320),
        tokenizer_class="LlamaTokenizer",
        chat_template=TEMPLATES["llama2"],
    )


def chat_ids(codec, pairs):
    return codec.encode_chat(Conversation(tuple(Message(*pair) for pair in pairs)))


def load_codec(folder):
    return TextCodec(read_tokenizer_files(folder))
