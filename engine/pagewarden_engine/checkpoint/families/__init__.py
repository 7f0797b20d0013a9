"""The model families, by the model_type in their config.json."""

from pagewarden_engine.checkpoint.families import (
    gemma,
    gemma4,
    gpt_oss,
    granite,
    llama,
    mistral,
    phi,
    qwen,
    qwen_next,
    smollm,
)
from pagewarden_engine.checkpoint.families.family import Multimodal

FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "ministral": mistral.MISTRAL,
    "ministral3": mistral.MINISTRAL3,
    "mixtral": mistral.MIXTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_next": qwen_next.QWEN3_NEXT,
    "qwen3_5_text": qwen_next.QWEN3_5,
    "qwen3_5_moe_text": qwen_next.QWEN3_5_MOE,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "gemma4_text": gemma4.GEMMA4,
    "gemma4_unified_text": gemma4.GEMMA4_UNIFIED,
    "gpt_oss": gpt_oss.GPT_OSS,
    "phi3": phi.PHI3,
    "granite": granite.GRANITE,
    "granitemoehybrid": granite.GRANITE4,
    "smollm3": smollm.SMOLLM3,
}
MULTIMODAL = {
    "mistral3": Multimodal("Mistral3ForConditionalGeneration", ("mistral", "ministral3")),
    "qwen3_5": Multimodal("Qwen3_5ForConditionalGeneration", ("qwen3_5_text",)),
    "qwen3_5_moe": Multimodal("Qwen3_5MoeForConditionalGeneration", ("qwen3_5_moe_text",)),
    "gemma3": Multimodal("Gemma3ForConditionalGeneration", ("gemma3_text",)),
    "gemma4": Multimodal("Gemma4ForConditionalGeneration", ("gemma4_text",)),
    "gemma4_unified": Multimodal("Gemma4UnifiedForConditionalGeneration", ("gemma4_unified_text",)),
}
