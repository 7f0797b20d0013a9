"""LoRA adapters that PEFT saves, and PEFT as their oracle."""

import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.support.families import load_oracle


@torch.no_grad()
def write_adapter(base, folder, *, seed=0, dtype=torch.float32, **settings):
    """The settings are LoraConfig's. PEFT's own start would leave the model as it is."""
    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | settings)
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(load_oracle(base), config)
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                noise = torch.randn(parameter.shape, generator=generator)
                parameter.copy_(0.4 * noise / parameter.shape[-1] ** 0.5)
        model.to(dtype).save_pretrained(folder)
    return folder


@torch.no_grad()
def peft_logprobs(base, adapter, tokens):
    """Of each token but the first. With no adapter, they are the base's."""
    model = load_oracle(base)
    if adapter:
        with warnings.catch_warnings(action="ignore"):
            model = PeftModel.from_pretrained(model, adapter)
    logits = model(input_ids=torch.tensor([tokens])).logits[0, :-1]
    return logits.log_softmax(-1)[range(len(logits)), tokens[1:]].numpy()
