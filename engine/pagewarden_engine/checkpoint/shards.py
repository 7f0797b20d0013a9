"""Which files hold a checkpoint's weights."""

import re
from collections.abc import Collection
from pathlib import Path

from pagewarden_engine.checkpoint.fields import Fields, quote
from pagewarden_engine.checkpoint.json_files import read_json
from pagewarden_engine.checkpoint.quantized.settings import GPTQ_FILE, INSTEAD
from pagewarden_engine.checkpoint.tensor_names import is_used
from pagewarden_engine.errors import StartupError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

_GPTQ_NAME = re.compile(r"(?!.*-\d+-of-\d+\.)[\w.+-]+")  # neither a shard nor a path
_EXL2_FILE = re.compile(r"output(-\d+-of-\d+)?\.safetensors")
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")


def shard_names(folder: Path, files: Collection[str], model: str) -> list[str]:
    """Picks the weight files from a checkpoint's file names. Only the index need be in the folder.

    Like transformers, this prefers the single file to an index. A shard that holds only what the
    decoder does not use, such as a vision tower, is left out.
    """
    if SINGLE_FILE in files:
        return [SINGLE_FILE]
    if INDEX_FILE in files:
        names = _read_index(folder / INDEX_FILE)
        for name in names:
            if name not in files:
                raise StartupError(
                    f"{model} lacks {quote(name)}, which {INDEX_FILE} names. "
                    "Copy or download the whole checkpoint."
                )
        return names
    found = sorted(name for name in files if name.endswith(".safetensors"))
    if GPTQ_FILE in files and len(found) == 1 and _GPTQ_NAME.fullmatch(found[0]):
        return found  # AutoGPTQ named it after its settings
    if found and all(_EXL2_FILE.fullmatch(name) for name in found):
        raise StartupError(
            f"{model} has only {quote(found[0])}, as EXL2 names its weights, and those are not "
            f"supported. {INSTEAD}."
        )
    if not found:
        _refuse_pickles(files, model)
    raise StartupError(
        f"{model} has neither {SINGLE_FILE} nor {INDEX_FILE}. "
        "Copy or download the whole checkpoint."
    )


def local_shards(folder: Path) -> list[Path]:
    return [folder / name for name in shard_names(folder, files_in(folder), str(folder))]


def adapter_file(files: Collection[str], adapter: str) -> str:
    if ADAPTER_WEIGHTS not in files:
        _refuse_pickles([name for name in files if name.startswith("adapter_model")], adapter)
        raise StartupError(f"{adapter} has no {ADAPTER_WEIGHTS}. Copy or download all of it.")
    return ADAPTER_WEIGHTS


def files_in(folder: Path) -> set[str]:
    try:
        return {path.name for path in folder.iterdir() if path.is_file()}
    except OSError as error:
        raise StartupError(f"{folder} cannot be read: {error.strerror}.") from None


def _refuse_pickles(files: Collection[str], model: str) -> None:
    for name in sorted(files):
        if name.endswith(_PICKLE_SUFFIXES) and name != "training_args.bin":
            raise StartupError(
                f"{model} has only pickled weights ({quote(name)}), which can run code when "
                "loaded. Convert them to safetensors."
            )


def _read_index(path: Path) -> list[str]:
    fields = Fields(path, read_json(path))
    weight_map = fields.section("weight_map").values
    names = [name for tensor, name in weight_map.items() if is_used(tensor)]
    if not names:
        raise fields.refusal("weight_map", "must give each tensor's file")
    for name in names:
        # Judged by name alone: in the hub's cache, every file is a link that leaves the folder.
        if not (isinstance(name, str) and name.isprintable() and Path(name).name == name):
            raise StartupError(
                f"{path} names {quote(name)}, which is not a file in its own folder."
            )
    return sorted(set(names))
