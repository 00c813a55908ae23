"""One name for a tensor, whichever class or release of `transformers` saved it."""

import re

_RENAMINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"^model\.(text|language)_model\.", "model."),  # a vision model's decoder
        (r"^language_model\.", ""),
        (r"^(?=(layers|embed_tokens|norm)\.)", "model."),  # a decoder with no head
        (r"^(bert|roberta)\.", ""),
        (r"LayerNorm\.gamma$", "LayerNorm.weight"),
        (r"LayerNorm\.beta$", "LayerNorm.bias"),
    ]
]


def usual_name(name: str) -> str:
    for pattern, replacement in _RENAMINGS:
        name = pattern.sub(replacement, name)
    return name
