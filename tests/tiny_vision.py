"""Tiny vision models, pictures for them, and what `transformers` makes of both."""

import base64
import io
from functools import cache
from unittest import mock

import numpy as np
import tiny
import torch
import transformers
from checker import Case, scores
from PIL import Image

from paceline.api.hosting.text_side import TextSide
from paceline.chat.images import ImageFile
from paceline.chat.template import IMAGE

_TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 4096}
_TEXT |= {"vocab_size": 320, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS, "pad_token_id": 0}
_VIT = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2}
_VIT |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 4}
_MROPE = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 99.0, "mrope_section": [2, 3, 3]}
}
_FIRST = tiny.VOCABULARY  # the id of a family's placeholder


def _qwen(processor, **tower):
    return {
        "config": {
            "text_config": _TEXT | _MROPE,
            "vision_config": {"depth": 2, "num_heads": 2, "patch_size": 2} | tower,
        },
        "tokens": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
        "written": "<|vision_start|><|image_pad|><|vision_end|>",
        "images": ("Qwen2VL", {"patch_size": 2, "min_pixels": 64, "max_pixels": 4000}),
        "processor": (processor, {}),
    }


def _smolvlm(name):
    return {
        "config": {"text_config": _TEXT, "vision_config": _VIT, "scale_factor": 2},
        "tokens": ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"],
        "written": "<image>",
        "images": (name, {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}),
        "processor": ("Idefics3", {"image_seq_len": 16}),  # SmolVLM's needs another package
    }


FAMILIES = {
    "qwen2_vl": _qwen("Qwen2VL", embed_dim=32, hidden_size=64),
    "qwen2_5_vl": _qwen(
        "Qwen2_5_VL",
        hidden_size=32,
        out_hidden_size=64,
        intermediate_size=44,
        window_size=16,
        fullatt_block_indexes=[1],
    ),
    "gemma3": {
        "config": {
            "text_config": _TEXT
            | {"sliding_window": 50, "layer_types": ["sliding_attention", "full_attention"]},
            "vision_config": _VIT | {"image_size": 64, "vision_use_head": False},
            "mm_tokens_per_image": 64,
        },
        "tokens": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "named": ["image_token", "boi_token", "eoi_token"],
        "written": "<start_of_image>",
        "images": ("Gemma3", {"size": {"height": 64, "width": 64}}),
        "processor": ("Gemma3", {"image_seq_length": 64}),
    },
    "internvl": {
        "config": {"text_config": _TEXT, "vision_config": _VIT, "image_seq_length": 16},
        "tokens": ["<IMG_CONTEXT>", "<img>", "</img>", "<video>"],
        "named": ["context_image_token", "start_image_token", "end_image_token", "video_token"],
        "written": "<IMG_CONTEXT>\n",
        "images": ("GotOcr2", {"size": {"height": 32, "width": 32}}),
        "processor": ("InternVL", {"image_seq_length": 16}),
    },
    "idefics3": _smolvlm("Idefics3"),
    "smolvlm": _smolvlm("SmolVLM"),
}


def save(folder, family, dtype=torch.float32, **settings):
    """Its template takes only lists of parts, as SmolVLM's first one does."""
    torch.manual_seed(0)
    about = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **about["config"] | settings)
    config.image_token_id = _FIRST
    model = transformers.AutoModelForImageTextToText.from_config(config)
    tiny.randomized(model).to(dtype).save_pretrained(folder)
    part = (
        "{% if p.type == 'image' %}{{ '"
        + about["written"]
        + "' }}{% else %}{{ p.text }}{% endif %}"
    )
    template = tiny.TEMPLATE.replace(
        "{{ m.content }}", "{% for p in m.content %}" + part + "{% endfor %}"
    )
    named = dict(zip(about.get("named", ()), about["tokens"], strict=False))
    tiny.save_tokenizer(folder, template=template, added=about["tokens"], **named)
    name, sizes = about["images"]
    getattr(transformers, f"{name}ImageProcessorPil")(**sizes).save_pretrained(folder)
    return folder


def library_processor(folder, family):
    name, settings = FAMILIES[family]["processor"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    images = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    # Some insist on a video processor, which needs torchvision.
    with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        return getattr(transformers, f"{name}Processor")(
            images, tokenizer, chat_template=tokenizer.chat_template, **settings
        )


def noise(width, height, seed=0):
    shape = height, width, 3
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, shape, np.uint8))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def case(folder, processor, *content):
    """`content` is texts and pictures. The prompt is ours, and must be the library's too."""
    pictures = [it for it in content if not isinstance(it, str)]
    parts = [
        {"type": "text", "text": it} if isinstance(it, str) else {"type": "image"} for it in content
    ]
    theirs = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    inputs = processor(
        text=[theirs], images=[pictures], add_special_tokens=False, return_tensors="pt"
    )

    side, text = (
        TextSide(folder, None),
        "".join(it if isinstance(it, str) else IMAGE for it in content),
    )
    prompt = side.template.render([{"role": "user", "content": text}], [], {})
    examined = list(side.images.examine([ImageFile(saved(it), False) for it in pictures], b""))
    tokens = side.tokenizer.encode(side.images.spell(prompt, examined), False)
    assert tokens.tolist() == inputs.pop("input_ids")[0].tolist()
    del inputs["attention_mask"]

    @cache
    def reference(whole):
        model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32
        )
        # It finds images by their placeholder, so an answer that says one can't be scored.
        assert model.config.image_token_id not in whole[len(tokens) :]
        padding = 0, len(whole) - len(tokens)
        more = {
            k: torch.nn.functional.pad(v, padding) for k, v in inputs.items() if "type_ids" in k
        }
        with torch.inference_mode():
            return scores(model(torch.tensor([whole]), **dict(inputs) | more).logits, whole)

    return Case(folder, tokens.tolist(), reference, side.images.locate(prompt, examined, tokens))
