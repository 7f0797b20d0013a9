"""A model's GGUF files: one, or the parts that llama-gguf-split cuts it into."""

import re
from pathlib import Path

from pagewarden_engine.checkpoint.fields import quote
from pagewarden_engine.checkpoint.gguf.header import Header, read_header
from pagewarden_engine.errors import StartupError

_ENDING = re.compile(r"(?:-([0-9]{5})-of-([0-9]{5}))?\.gguf\Z", re.IGNORECASE)


def is_gguf(name: str) -> bool:
    return bool(_ENDING.search(name))


def model_name(name: str) -> str:
    """What the names of a model's parts have in common."""
    return _ENDING.sub("", name)


def part_names(name: str) -> list[str]:
    """All of them, given any one."""
    ending = _ENDING.search(name)
    if not (ending and ending[1] and int(ending[2])):
        return [name]
    before, after = name[: ending.start(1)], name[ending.end(1) :]
    return [f"{before}{number + 1:05d}{after}" for number in range(int(ending[2]))]


def read_parts(path: Path) -> Header:
    """The first part's metadata, and every part's tensors."""
    whole = read_header(path)
    count = whole.metadata.integer("split.count", lowest=0) or 1
    if count == 1:
        return whole
    names = part_names(path.name)
    if len(names) != count:
        raise StartupError(
            f"{path} is one of {count} parts, which are found by their names. Name the first "
            f"NAME-00001-of-{count:05d}.gguf, and the others likewise."
        )
    if path.name != names[0]:
        raise StartupError(f"{path} is not the first of its parts. Give --model {names[0]}.")
    total = whole.metadata.get("split.tensors.count")
    for number, other in enumerate(map(path.with_name, names)):
        if not other.is_file():
            raise StartupError(f"{other} is missing. Copy or download all {count} parts.")
        part = read_header(other) if number else Header(whole.metadata, {})
        for key, due in {"split.no": number, "split.tensors.count": total}.items():
            if part.metadata.get(key) != due:
                raise part.metadata.refusal(key, f"part {number + 1} should have {quote(due)}")
        if twice := whole.tensors.keys() & part.tensors.keys():
            raise StartupError(
                f"{other} has the tensor {quote(min(twice))}, and so has an earlier part. "
                "Are the parts from different files?"
            )
        whole.tensors.update(part.tensors)
    if len(whole.tensors) != total:
        raise whole.metadata.refusal("split.tensors.count", f"the parts have {len(whole.tensors)}")
    return whole
