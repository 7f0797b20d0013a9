"""The model families, by the model_type in their config.json."""

from pagewarden_engine.checkpoint.families import gemma, granite, llama, mistral, qwen, smollm

FAMILIES = {
    "llama": llama.LLAMA,
    "mistral": mistral.MISTRAL,
    "ministral": mistral.MISTRAL,
    "mixtral": mistral.MIXTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
    "gemma3_text": gemma.GEMMA3_TEXT,
    "gemma3": gemma.GEMMA3,
    "granite": granite.GRANITE,
    "granitemoehybrid": granite.GRANITE4,
    "smollm3": smollm.SMOLLM3,
}
