"""Tiny models, saved as a user's would be."""

from itertools import pairwise

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
BOS, EOS = 0, 1
OWL = "🦉".encode()
# Tokens of several bytes. Nothing merges into them, so only a model can say them.
WORDS = [b"go", b" HA", OWL[:2], OWL[2:], OWL[1:], "語".encode()]
DEEPSEEK = {"num_key_value_heads": 4, "first_k_dense_replace": 1, "moe_intermediate_size": 12}
DEEPSEEK |= {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
SMALL_LATENT = {"kv_lora_rank": 22, "qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "v_head_dim": 6}
VOCABULARY = 2 + 256 + len(WORDS)


def token(data, words=WORDS):
    return 2 + data[0] if len(data) == 1 else 258 + words.index(data)


def spell(data):
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
    hidden = [byte for byte in range(256) if byte not in printable]
    return "".join(chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in data)


def save_tokenizer(folder, words=WORDS, template=TEMPLATE, added=(), **named):
    pieces = ["<s>", "</s>", *(spell([byte]) for byte in range(256)), *map(spell, words)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    tokenizer.add_special_tokens(list(added))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=template,
        extra_special_tokens=named,
    ).save_pretrained(folder)


def build(family, **settings):
    return transformers.AutoModelForCausalLM.from_config(configure(family, **settings))


def configure(family, **settings):
    defaults = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    return transformers.AutoConfig.for_model(family, **defaults | settings)


def save_random(folder, family="llama", dtype=torch.float32, shard="1GB", seed=0, **settings):
    torch.manual_seed(seed)
    randomized(build(family, **settings)).to(dtype).save_pretrained(folder, max_shard_size=shard)
    save_tokenizer(folder)
    return folder


def randomized(model):
    for name, weight in model.named_parameters():  # the library starts biases and norms flat
        fan_in = weight[0].numel() if weight.dim() > 3 else weight.shape[-1]
        spread = fan_in**-0.5 * 1.5 if weight.dim() > 1 else 0.3
        weight.data.normal_(weight.dim() == 1 and name.endswith("weight"), spread)
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.normal_(0, 0.2)
    return model


def save_scripted(folder, scripts, words=WORDS, positions=1024, **tokenizer):
    """A model that follows each token of a script with the next, and any other with the end."""
    size = -(-(258 + len(words)) // 8) * 8
    model = build(
        "llama",
        vocab_size=size,
        hidden_size=size,
        num_hidden_layers=1,
        max_position_embeddings=positions,
    )
    following = dict.fromkeys(range(size), EOS)
    for script in scripts:
        following.update(pairwise(token(piece, words) for piece in script))
    for name, weight in model.named_parameters():
        weight.data.fill_("norm" in name)
    model.model.embed_tokens.weight.data = torch.eye(size)
    for before, after in following.items():
        model.lm_head.weight.data[after, before] = 3
    model.save_pretrained(folder)
    save_tokenizer(folder, words, **tokenizer)
    return folder
