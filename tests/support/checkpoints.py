"""Tiny random checkpoints, written by transformers."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast
from transformers.utils import logging

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOL_MODEL = "ibm-granite/granite-4.0-350m"

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0, 1 and 2
EOS_ID = 2
TOKENIZER_SIZE = 320

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

_MERGE_CORPUS = [
    "The user asks the assistant what the capital of France is, and the assistant answers.",
    "The system holds the pages of the cache until the request that holds them has ended.",
    "Hello there, world! Tell me a story about the weather in the mountains this morning.",
    "café naïve 日本語 привет 🙂",
]


def _byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENIZER_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_MERGE_CORPUS, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=CHAT_TEMPLATE,
    )


_TOKENIZERS = {"byte_level": _byte_level_tokenizer}


@torch.no_grad()
def randomize(model, seed):
    """Keeps activations near unit size. transformers' own start gives almost uniform logits."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "norm" in name:
            parameter.add_(0.2 * noise)  # from 1, or from 0 in Gemma
        elif name.endswith("bias"):
            parameter.copy_(0.3 * noise)
        elif name.endswith("scale"):
            parameter.add_(0.2 * noise)
        elif name.endswith("sinks"):
            parameter.copy_(3 + noise)
        elif name.endswith("A_log"):
            parameter.copy_(torch.linspace(-6, 0, len(noise)))  # some heads remember for long
        else:
            # Sharper attention makes position matter, and a louder head makes tokens differ.
            loud = any(part in name for part in ("q_proj", "o_proj", "embed_tokens", "lm_head"))
            parameter.copy_((2 if loud else 1) * noise / parameter.shape[-1] ** 0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.2, generator=generator)


def write_tiny_checkpoint(
    folder,
    *,
    seed=0,
    dtype=torch.bfloat16,
    max_shard_size=None,
    tokenizer="byte_level",
    model_type="llama",
    **config_overrides,
) -> Path:
    """Writes a two-layer model with its tokenizer and chat template, and returns the folder.

    The overrides go to its config. A vocab_size above TOKENIZER_SIZE gives a head that is wider
    than the tokenizer.
    """
    folder = Path(folder)
    settings = {
        "vocab_size": TOKENIZER_SIZE,
        "hidden_size": 64,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": EOS_ID,
    }
    config = AutoConfig.for_model(model_type, **settings | config_overrides)
    model = AutoModelForCausalLM.from_config(config)
    randomize(model, seed)
    model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
    model.generation_config = GenerationConfig(
        bos_token_id=config.bos_token_id, eos_token_id=config.eos_token_id
    )
    logging.disable_progress_bar()
    model.save_pretrained(folder, max_shard_size=max_shard_size or "1GB")
    _TOKENIZERS[tokenizer]().save_pretrained(folder)
    return folder
