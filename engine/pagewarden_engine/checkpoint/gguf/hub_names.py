"""Picks the files that a type such as Q4_K_M means, from those of a hub repository."""

import re
from collections.abc import Collection

from pagewarden_engine.checkpoint.fields import quote
from pagewarden_engine.checkpoint.gguf.parts import is_gguf, model_name, part_names
from pagewarden_engine.errors import StartupError

_MOST_SHOWN = 40


def choose_files(files: Collection[str], model: str, wanted: str) -> list[str]:
    """The parts of the one model whose name ends so, the first one first."""
    models = _models(files)
    ending = re.compile(rf"(^|[-._/]){re.escape(model_name(wanted))}\Z", re.IGNORECASE)
    matches = [name for name in models if ending.search(name)]
    if not matches:
        raise StartupError(f"{model} has no GGUF file of type {wanted}. {offer(files, model)}")
    if len(matches) > 1:
        raise StartupError(
            f"{model} has several files of type {wanted}. Give more of the name after the colon: "
            f"{_some(matches)}."
        )
    parts = part_names(models[matches[0]])
    if missing := [name for name in parts if name not in files]:
        raise StartupError(f"{model} lacks {quote(missing[0])}, which is one part of {wanted}.")
    return parts


def has_only_gguf(files: Collection[str]) -> bool:
    """As weights. A config.json says nothing, since many publishers put one beside them."""
    return any(map(is_gguf, files)) and not any(name.endswith(".safetensors") for name in files)


def offer(files: Collection[str], model: str) -> str:
    """What to ask for instead."""
    if kinds := {re.split("[-./]", name)[-1] for name in _models(files)}:
        return f"Give --model {model}:TYPE, with one of these: {_some(kinds)}."
    return "Choose a model in transformers' format, or one with GGUF files."


def _models(files: Collection[str]) -> dict[str, str]:
    """One file of each. Where a model is there both whole and in parts, it is the whole one."""
    return {
        model_name(name): name
        for name in sorted(files, key=len, reverse=True)
        # An mmproj is the part of a model that sees images, and has a type in its name too.
        if is_gguf(name) and "mmproj" not in name.lower() and not {"", ".."} & {*name.split("/")}
    }


def _some(names: Collection[str]) -> str:
    return ", ".join(quote(name)[1:].removesuffix('"') for name in sorted(names)[:_MOST_SHOWN])
