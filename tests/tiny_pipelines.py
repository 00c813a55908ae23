"""Tiny random diffusers pipelines, saved as a user's would be."""

import tempfile

import diffusers
import tiny
import torch
import transformers

WIDTH = 32  # of text embeddings


def save(folder, family, dtype=torch.float32):
    torch.manual_seed(0)
    pipeline = FAMILIES[family]()
    for name, weight in pipeline.components.get(
        "transformer", torch.nn.Module()
    ).named_parameters():
        if name.endswith(("to_q.weight", "_k_proj.weight", "_v_proj.weight")) or "norm_q" in name:
            weight.data *= 4  # so that attention, and with it the prompt, shows in the picture
    pipeline.to(dtype=dtype).save_pretrained(folder)
    return folder


def flux(**settings):
    defaults = {"in_channels": 16, "num_layers": 2, "num_single_layers": 2, "guidance_embeds": True}
    defaults |= {"attention_head_dim": 16, "num_attention_heads": 4, "axes_dims_rope": [4, 6, 6]}
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=_vae(),
        text_encoder=transformers.CLIPTextModel(_clip(WIDTH)),
        tokenizer=_tokenizer(),
        text_encoder_2=_t5(),
        tokenizer_2=_tokenizer(),
        transformer=diffusers.FluxTransformer2DModel(
            joint_attention_dim=WIDTH, pooled_projection_dim=WIDTH, **defaults | settings
        ),
    )


def sd3(**settings):
    defaults = {"sample_size": 16, "num_layers": 3, "attention_head_dim": 16}
    defaults |= {"num_attention_heads": 4, "qk_norm": "rms_norm", "dual_attention_layers": (0,)}
    settings = defaults | settings
    return diffusers.StableDiffusion3Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=_vae(),
        text_encoder=transformers.CLIPTextModelWithProjection(_clip(WIDTH // 2)),
        tokenizer=_tokenizer(),
        text_encoder_2=transformers.CLIPTextModelWithProjection(_clip(WIDTH // 2)),
        tokenizer_2=_tokenizer(),
        text_encoder_3=_t5(),
        tokenizer_3=_tokenizer(),
        transformer=diffusers.SD3Transformer2DModel(
            in_channels=4,
            out_channels=4,
            joint_attention_dim=WIDTH,
            pooled_projection_dim=WIDTH,
            caption_projection_dim=settings["attention_head_dim"] * settings["num_attention_heads"],
            **settings,
        ),
    )


def qwen(**settings):
    defaults = {"num_layers": 2, "attention_head_dim": 16, "num_attention_heads": 4}
    defaults |= {"axes_dims_rope": (4, 6, 6)}
    text = {"vocab_size": tiny.VOCABULARY, "hidden_size": WIDTH, "intermediate_size": WIDTH}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    encoder = transformers.Qwen2_5_VLConfig(
        text_config=text, vision_config=vision | {"out_hidden_size": WIDTH}
    )
    return diffusers.QwenImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKLQwenImage(
            base_dim=8,
            z_dim=4,
            dim_mult=[1, 2, 2],
            num_res_blocks=1,
            temperal_downsample=[False, True],
            latents_mean=[0.0] * 4,
            latents_std=[1.0] * 4,
        ),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(encoder),
        tokenizer=_tokenizer(),
        transformer=diffusers.QwenImageTransformer2DModel(
            in_channels=16, out_channels=4, joint_attention_dim=WIDTH, **defaults | settings
        ),
    )


def unet():
    """Stable Diffusion 1, with a scheduler that adds noise at each step."""
    return diffusers.StableDiffusionPipeline(
        scheduler=diffusers.EulerAncestralDiscreteScheduler(steps_offset=1),
        vae=_vae(),
        text_encoder=transformers.CLIPTextModel(_clip(WIDTH)),
        tokenizer=_tokenizer(),
        unet=diffusers.UNet2DConditionModel(
            sample_size=8,
            block_out_channels=(16, 32),
            layers_per_block=1,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            cross_attention_dim=WIDTH,
            norm_num_groups=4,
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


FAMILIES = {"flux": flux, "sd3": sd3, "qwen": qwen, "unet": unet}


def _tokenizer():
    with tempfile.TemporaryDirectory() as folder:
        tiny.save_tokenizer(folder, template=None)
        return transformers.AutoTokenizer.from_pretrained(
            folder, pad_token="</s>", model_max_length=77
        )


def _clip(width):
    return transformers.CLIPTextConfig(
        vocab_size=tiny.VOCABULARY,
        hidden_size=width,
        projection_dim=width,
        intermediate_size=width,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=tiny.BOS,
        eos_token_id=tiny.EOS,
    )


def _t5():
    sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": WIDTH, "num_layers": 1, "num_heads": 2}
    return transformers.T5EncoderModel(transformers.T5Config(vocab_size=tiny.VOCABULARY, **sizes))


def _vae():
    return diffusers.AutoencoderKL(
        block_out_channels=(8, 8, 8),
        down_block_types=["DownEncoderBlock2D"] * 3,
        up_block_types=["UpDecoderBlock2D"] * 3,
        norm_num_groups=4,
        scaling_factor=1.0,
        shift_factor=0.1,
        mid_block_add_attention=False,
    )
