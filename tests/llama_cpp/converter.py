"""Runs llama.cpp's converter: `python converter.py SOURCE FOLDER...`.

Each folder gets plain.gguf, and fused.gguf with the options that put matrices together.

It has a process of its own, as it needs its own copy of the gguf package. Only its vocabulary step
is changed: the tiny models' tokenizer is byte-level in every family, and not one that it knows.
"""

import json
import sys
from pathlib import Path

source, *folders = sys.argv[1:]
sys.path[:0] = [source, str(Path(source, "gguf-py"))]

import convert_hf_to_gguf  # noqa: E402
from conversion import TextModel, get_model_class  # noqa: E402

TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
get_model_class("LlamaForCausalLM").set_vocab = TextModel._set_vocab_gpt2  # Ministral 3 calls it

for folder in folders:
    [name] = json.loads(Path(folder, "config.json").read_text())["architectures"]
    get_model_class(name).set_vocab = TextModel._set_vocab_gpt2
    fusing = ["--fuse-qkv"]
    if name.startswith(("Qwen3_5", "Qwen3Next")):  # it fails on the other mixtures
        fusing.append("--fuse-gate-up-exps")
    for stem, options in {"plain": [], "fused": fusing}.items():
        sys.argv[1:] = [folder, "--outtype", "f32", "--outfile", f"{folder}/{stem}.gguf", *options]
        convert_hf_to_gguf.main()
