"""Spells an attempt as a request of vLLM's, and its outputs as ours."""

import asyncio
import json
import re
from array import array
from typing import Any

import torch
from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.multimodal.inputs import PlaceholderRange
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from paceline.errors import RequestError
from paceline.kv.keys import digest
from paceline.models.vision.families import VISION_FAMILIES
from paceline.models.vision.pixels import read_pixels
from paceline.protocol import LOWEST_LOGPROB, Image, Logprobs, Output, Submit

_MAX_HELD_BACK = 100  # past 128 with the model's own, its GPU sampler takes the engine down
_LEAST_TEMPERATURE = 0.01


def sampling_params(request: Submit, ticket: bytes | None) -> SamplingParams:
    """Any output so far becomes part of the prompt, so limits are lowered by its length."""
    sampling = request.sampling
    generated = len(array("i", request.tokens)) - request.prompt_length
    if generated and sampling.remembers_output:
        raise RequestError(
            "its replica was lost, and vLLM can't go on with an answer that has a schema, a "
            "grammar, or a presence or frequency penalty: send the request again",
            status=503,
        )
    if sampling.thinking_limit:
        raise RequestError("a budget for thinking is not supported on --engine vllm")
    if sampling.min_tokens and len(sampling.stop_tokens) > _MAX_HELD_BACK:
        raise RequestError(f"with min_tokens, vLLM takes at most {_MAX_HELD_BACK} stop_token_ids")
    is_greedy = sampling.temperature < _LEAST_TEMPERATURE or not sampling.top_p
    # With the same seed, a resumed answer would draw its first random numbers again.
    seed = int.from_bytes(digest(sampling.seed, request.choice, generated)[:7])
    grammar = sampling.grammar and StructuredOutputsParams(grammar=_as_lark(sampling.grammar))
    return SamplingParams(
        max_tokens=max(1, sampling.max_tokens - generated),
        min_tokens=max(0, sampling.min_tokens - generated),
        seed=seed if sampling.is_seeded else None,  # a seed turns its fastest samplers off
        temperature=0 if is_greedy else sampling.temperature,
        top_p=sampling.top_p or 1,
        top_k=max(0, min(sampling.top_k, 2**31 - 1)),
        min_p=sampling.min_p,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=sampling.repetition_penalty,
        logit_bias=sampling.logit_bias or None,
        stop_token_ids=list(sampling.stop_tokens),
        ignore_eos=not grammar,  # which always ends with one. Any other that counts is among those
        logprobs=sampling.logprobs,
        prompt_logprobs=sampling.prompt_logprobs,
        structured_outputs=grammar or None,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        extra_args={"kv_transfer_params": {"ticket": ticket}} if ticket else None,
        skip_clone=True,
    )


async def engine_input(engine: Any, request: Submit) -> Any:
    tokens, salt = array("i", request.tokens).tolist(), request.root.hex()
    if not (images := request.images):
        return tokens_input(tokens, cache_salt=salt)
    # vLLM makes the pixels' tensors, but the prompt and the images' places in it are ours.
    family = VISION_FAMILIES[engine.model_config.hf_config.model_type]
    prompt = {
        "prompt_token_ids": [engine.get_tokenizer().convert_tokens_to_ids(family.marker)]
        * len(images),
        "multi_modal_data": {
            "image": [await asyncio.to_thread(read_pixels, it.file, it.is_small) for it in images]
        },
        "multi_modal_uuids": {"image": [it.key.hex() for it in images]},
    }
    (rendered,) = await engine.renderer.render_cmpl_async([prompt])
    places = list(map(_place, images))
    for ours, theirs in zip(places, rendered["mm_placeholders"]["image"], strict=True):
        if ours.get_num_embeds() != theirs.get_num_embeds():
            counts = theirs.get_num_embeds(), ours.get_num_embeds()
            message = "vLLM makes {} tokens of an image, and transformers {}".format(*counts)
            raise RequestError(message, status=500)
    return rendered | {
        "prompt_token_ids": tokens,
        "mm_placeholders": {"image": places},
        "cache_salt": salt,
    }


def output_of(request: Submit, result: Any, is_first: bool) -> Output:
    (choice,), sampling = result.outputs, request.sampling
    output = Output(request.id, list(choice.token_ids) if sampling.max_tokens else [])
    if choice.logprobs:
        output.logprobs = _scores(output.tokens, choice.logprobs, sampling.logprobs or 0)
    if is_first:
        output.cached_tokens = result.num_cached_tokens or 0
        if sampling.prompt_logprobs is not None:
            prompt = array("i", request.tokens)[1:].tolist()
            output.prompt_logprobs = _scores(
                prompt, result.prompt_logprobs[1:], sampling.prompt_logprobs
            )
    if choice.finish_reason in ("stop", "length"):
        output.finish = choice.finish_reason if sampling.max_tokens else "length"
    elif choice.finish_reason:
        output.error = f"vLLM ended the request: {choice.finish_reason}"
    return output


def _scores(tokens: list[int], tables: list[dict[int, Any]], alternatives: int) -> list[Logprobs]:
    scores = []
    for token, table in zip(tokens, tables, strict=False):
        values = {own: max(it.logprob, LOWEST_LOGPROB) for own, it in table.items()}
        top = sorted(values.items(), key=lambda it: -it[1])[:alternatives]
        scores.append(Logprobs(values[token], top))
    return scores


def _place(image: Image) -> PlaceholderRange:
    start, stop = image.runs[0][0], image.runs[-1][1]
    is_embedded = torch.zeros(stop - start, dtype=torch.bool)
    for first, last in image.runs:
        is_embedded[first - start : last - start] = True
    return PlaceholderRange(start, stop - start, is_embedded if len(image.runs) > 1 else None)


def _as_lark(grammar: str) -> str:
    """vLLM takes one Lark text, so the content's grammar is nested in the output's."""
    outer, *content = (it["lark_grammar"] for it in json.loads(grammar)["grammars"])
    if not content:
        return outer
    outer = re.sub(r"(?m)^(start: .*)@content\)$", r"\1content)", outer)
    return f"{outer}\ncontent: %lark {{\n{content[0]}\n}}"
