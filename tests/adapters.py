"""LoRA adapters, as PEFT saves and applies them."""

from functools import cache

import peft
import torch
import transformers
from checker import PROMPT, Case, scores

from paceline.models.peft import read_adapter


def _load(base):
    return transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)


def save_adapter(base, folder, seed=0, spread=0.1, **settings):
    torch.manual_seed(seed)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings
    model = peft.get_peft_model(_load(base), peft.LoraConfig(**settings))
    for name, weight in model.named_parameters():
        if "lora_B" in name:  # which starts at 0
            weight.data.normal_(0, spread)
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


def adapted_case(base, adapter, prompt=PROMPT):
    @cache
    def reference(tokens):
        model = peft.PeftModel.from_pretrained(_load(base), adapter)
        with torch.inference_mode():
            return scores(model(torch.tensor([tokens])).logits, tokens)

    return Case(base, prompt, reference, adapter=read_adapter(adapter).modules)
