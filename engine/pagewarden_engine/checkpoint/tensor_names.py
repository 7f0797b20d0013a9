"""Maps the names and layouts that transformers 4 and 5 save to the one that the decoder reads."""

import re
from collections.abc import Iterator

from pagewarden_engine.checkpoint.design import MOST_EXPERTS, Design

# Buffers that follow from the config, the parts of a multimodal model that see or hear, and the
# layers that predict further tokens.
_UNUSED = re.compile(
    r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$"
    r"|^(model\.)?(vision_tower|multi_modal_projector|visual|vision_embedder|embed_vision)\."
    r"|^(model\.)?(audio_tower|embed_audio|mtp)\."
)
_RENAMES = (
    (r"^language_model\.(?=model\.|lm_head\.)", ""),
    (r"^(model\.)?language_model\.", "model."),
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"(?<=[0-9])\.(?=experts\.|router\.)", ".mlp."),
    (r"\.mlp\.router\.(proj\.)?", ".mlp.gate."),
    (r"\.w1\.weight$", ".gate_proj.weight"),
    (r"\.w3\.weight$", ".up_proj.weight"),
    (r"\.w2\.weight$", ".down_proj.weight"),
    (r"\.shared_mlp\.input_linear\.", ".mlp.gate_up_proj."),
    (r"\.shared_mlp\.output_linear\.", ".mlp.down_proj."),
)
# Tensors that hold every expert's matrices, and the matrices of one expert, top to bottom.
STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def is_used(name: str) -> bool:
    return not _UNUSED.search(name)


def idle_names(design: Design) -> Iterator[str]:
    """A layer that reads another's keys may be saved with the means to make its own."""
    for index, layer in enumerate(design.layers):
        if layer.keys_from is not None:
            for module in ("k_proj", "v_proj", "k_norm"):
                yield f"model.layers.{index}.self_attn.{module}.weight"


def renamed(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def unfused(name: str, outputs: int) -> list[tuple[str, slice]]:
    """The matrices in one, with their rows. An MLP's gate and up may be one, the gate on top."""
    if not name.endswith(".mlp.gate_up_proj.weight"):
        return [(name, slice(0, outputs))]
    return [
        (name.replace("gate_up", "gate"), slice(0, outputs // 2)),
        (name.replace("gate_up", "up"), slice(outputs // 2, outputs)),
    ]


def parameters_in(name: str, shape: tuple[int, ...]) -> Iterator[tuple[str, tuple[int, ...], int]]:
    """The name, shape and first element of each parameter that a stored tensor holds."""
    name = renamed(name)
    module, _, leaf = name.rpartition(".")
    matrices = STACKS.get(leaf)
    if matrices and len(shape) == 3 and shape[0] <= MOST_EXPERTS and shape[1] % len(matrices) == 0:
        rows = shape[1] // len(matrices)
        for expert in range(shape[0]):
            for place, matrix in enumerate(matrices):
                first = (expert * shape[1] + place * rows) * shape[2]
                yield f"{module}.{expert}.{matrix}.weight", (rows, shape[2]), first
    else:
        yield name, shape, 0
