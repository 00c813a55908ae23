"""From logits to tokens. A token depends on its sequence alone, never on when it was drawn."""

import struct
from collections.abc import Callable
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from paceline.engine.sequence import Sequence
from paceline.kernels.ops import Draws, Ops, QueuedOps
from paceline.protocol import LOWEST_LOGPROB, Logprobs

_GREEDY_BELOW = 1e-5
_DRAW = struct.Struct("<QII")


def draw_tokens(
    ops: Ops, logits: torch.Tensor, rows: dict[Sequence, int]
) -> list[tuple[int, list[Logprobs]]]:
    """Each sequence's next token (-1 if its logits are not numbers), with logprobs if asked."""
    distributions = {
        sequence: logits[row].log_softmax(0)
        for sequence, row in rows.items()
        if sequence.sampling.logprobs is not None
    }
    tokens = ops.sample(logits, _prepare(logits, rows, lambda it: len(it.tokens)))
    return [
        (token, [_report(distributions[sequence], token, sequence.sampling.logprobs or 0)])
        if sequence in distributions
        else (token, [])
        for sequence, token in zip(rows, tokens, strict=True)
    ]


def can_draw_ahead(sequence: Sequence) -> bool:
    """Its next token's draw needs neither the token before nor anything read back."""
    sampling = sequence.sampling
    return (
        sampling.logprobs is None
        and not (sequence.guide or sampling.presence_penalty or sampling.frequency_penalty)
        and sampling.repetition_penalty == 1
        and sequence.generated >= sampling.min_tokens
    )


def queue_tokens(
    ops: QueuedOps, logits: torch.Tensor, rows: dict[Sequence, int]
) -> Callable[[], list[int]]:
    """For the step that was launched last, before it has landed."""
    return ops.queue_sample(logits, _prepare(logits, rows, lambda it: it.planned))


def _prepare(
    logits: torch.Tensor, rows: dict[Sequence, int], position: Callable[[Sequence], int]
) -> Draws:
    for sequence, row in rows.items():
        _adjust(logits, row, sequence)
    settings = np.array([_settings(it, position(it)) for it in rows], np.float32)
    masks = [guide.mask() if (guide := sequence.guide) else None for sequence in rows]
    return Draws(np.array(list(rows.values()), np.int32), settings, masks)


def score_prompt(sequence: Sequence, logits: torch.Tensor) -> None:
    """Add the logprobs of the next prompt tokens, one for each row."""
    for row in logits:
        token = sequence.tokens[len(sequence.prompt_logprobs) + 1]
        alternatives = sequence.sampling.prompt_logprobs or 0
        sequence.prompt_logprobs.append(_report(row.log_softmax(0), token, alternatives))


def _report(logprobs: torch.Tensor, token: int, alternatives: int) -> Logprobs:
    top = []
    if alternatives:
        values, tokens = logprobs.topk(min(alternatives, len(logprobs)))
        top = list(zip(tokens.tolist(), values.clamp(min=LOWEST_LOGPROB).tolist(), strict=True))
    return Logprobs(max(float(logprobs[token]), LOWEST_LOGPROB), top)


def _settings(sequence: Sequence, position: int) -> tuple[float, ...]:
    sampling = sequence.sampling
    noise = blake2b(_DRAW.pack(sampling.seed, sequence.choice, position), digest_size=3)
    temperature = sampling.temperature if sampling.temperature >= _GREEDY_BELOW else 0
    number = int.from_bytes(noise.digest()) / 2**24
    return temperature, sampling.min_p, sampling.top_k, sampling.top_p, number


def _adjust(logits: torch.Tensor, row: int, sequence: Sequence) -> None:
    """Apply the bias, the penalties and `min_tokens` in place."""
    sampling = sequence.sampling

    def beside(numbers: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(numbers).to(logits.device)

    if bias := sampling.logit_bias:
        tokens, amounts = np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32)
        logits[row].index_add_(0, beside(tokens), beside(amounts))
    if (penalty := sampling.repetition_penalty) != 1:
        seen = beside(np.array(sequence.tokens))
        values = logits[row, seen]
        logits[row, seen] = torch.where(values > 0, values / penalty, values * penalty)
    if sequence.generated and (sampling.presence_penalty or sampling.frequency_penalty):
        output = sequence.tokens[sequence.prompt_length :]
        said, counts = map(beside, np.unique(output, return_counts=True))
        logits[row, said] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if sequence.generated < sampling.min_tokens and not (
        sequence.guide and sequence.guide.is_complete
    ):
        logits[row, list(sampling.stop_tokens)] = -torch.inf
