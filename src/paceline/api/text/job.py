"""One HTTP request's generation: all of its choices, from submission to their last text."""

from dataclasses import dataclass
from typing import NamedTuple

from paceline.api.hosting.served import ServedModel
from paceline.api.job import BaseJob
from paceline.chat.answer import Answer, Delta, TextOptions
from paceline.cluster.record import Record, TokenChain
from paceline.protocol import Output, Sampling

_QUICK_LOGPROBS = 128


@dataclass(frozen=True)
class Prompt:
    chain: TokenChain
    sampling: Sampling
    echo: str | None = None  # the text that each answer begins with


class Usage(NamedTuple):
    """In tokens."""

    prompt: int
    cached: int
    pulled: int
    output: int
    reasoning: int


class Job(BaseJob[Delta]):
    """Text is made as outputs arrive, so a stop string ends a choice however slow its reader is."""

    def __init__(
        self,
        model: ServedModel,
        prompts: list[Prompt],
        choices: int,
        text: TextOptions,
        tenant: str,
    ) -> None:
        records = [
            Record(prompt.chain, prompt.sampling, choice, tenant, self, model.adapter)
            for prompt in prompts
            for choice in range(choices)
        ]
        super().__init__(model, records)
        self.model, self._prompts, self._choices = model, prompts, choices
        self._prompt_tokens = sum(len(prompt.chain.tokens) for prompt in prompts)
        self._answers = [Answer(model.tokenizer, text) for _ in records]
        self._changed: dict[int, None] = {}

    def is_slow_to_spell(self, parts: list[tuple[int, Delta]]) -> bool:
        return sum(len(delta.scored) for _, delta in parts) > _QUICK_LOGPROBS

    def _take_new(self) -> list[tuple[int, Delta]]:
        changed, self._changed = self._changed, {}
        return [(index, self._answers[index].take()) for index in changed]

    def usage(self) -> Usage:
        # A prompt counts once, as the choice that came to it first found it.
        starts, records = range(0, len(self.records), self._choices), self.records
        firsts = [
            min(records[at : at + self._choices], key=lambda it: it.cached_tokens) for at in starts
        ]
        return Usage(
            prompt=self._prompt_tokens,
            cached=sum(it.cached_tokens for it in firsts),
            pulled=sum(it.pulled_tokens for it in firsts),
            output=sum(answer.tokens for answer in self._answers),
            reasoning=sum(answer.reasoning_tokens for answer in self._answers),
        )

    def on_output(self, record: Record, output: Output) -> None:
        index = self._indexes[record]
        answer, prompt = self._answers[index], self._prompts[index // self._choices]
        if prompt.echo is not None and not answer.tokens:
            scored = prompt.sampling.prompt_logprobs is not None
            answer.echo(
                prompt.echo,
                prompt.chain.tokens.tolist(),
                output.prompt_logprobs if scored else None,
            )
        answer.feed(output)
        if answer.finish:
            self._dispatcher.cancel([record], "length" if answer.finish == "length" else "stop")
            self._unfinished -= 1
        self._changed[index] = None
        self.news.set()
