"""Reads the quantization_config of config.json."""

from pagewarden_engine.checkpoint.fields import Fields


def read_quantization(fields: Fields) -> None:
    for name in ("quantization_config", "compression_config", "quantization"):
        if fields.get(name):
            settings = fields.section(name)
            problem = "only bfloat16, float16 and float32 weights are supported"
            if settings.get("quant_method"):
                raise settings.refusal("quant_method", problem)
            raise fields.refusal(name, problem)
