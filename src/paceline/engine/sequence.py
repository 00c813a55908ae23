"""One choice of one request, as the engine sees it."""

from array import array
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from paceline.engine.sights import Run, Sights, first_unseen
from paceline.engine.speculation import Guesser
from paceline.kv.keys import BLOCK_TOKENS, extend_keys
from paceline.protocol import Finish, Logprobs, Submit

if TYPE_CHECKING:
    from paceline.engine.guide import Guide


class Sequence:
    """It has known tokens and computed tokens, and each step narrows the gap."""

    def __init__(
        self, request: Submit, guide: Future[Guide] | None = None, sights: Sights | None = None
    ) -> None:
        self._guide, self._images = guide, request.images
        self.image_runs = sights.runs_of(request) if sights else []
        self.id, self.tenant, self.choice = request.id, request.tenant, request.choice
        self.sampling, self.prompt_length = request.sampling, request.prompt_length
        self.tokens = array("i", request.tokens)
        self.alone, self.adapter = request.alone, request.adapter
        self.is_mutual = bool(self.sampling.reading and self.sampling.reading.is_mutual)
        self.pooled_rows: list[Any] = []  # the last layer's so far, by step
        self.computed = 0
        self.in_flight = 0  # the tokens after those, in steps that have not landed
        self.guesser = Guesser()
        self.guesses: list[int] = []  # that follow its last token, while that is in flight
        self.has_output = False  # here: one that was resumed has generated tokens from the start
        self.cached_tokens: int | None = None  # found when it was first admitted
        self.prompt_logprobs: list[Logprobs] = []
        # By layer group. Entries that fell out of a window are stale.
        self.tables: list[array[int]] = []
        self.root = request.root
        self.keys: list[bytes] = []
        if not self.is_mutual:  # or else a block depends on the tokens after it
            extend_keys(self.keys, self.root, self.tokens, self._images)
        self.awaited_key: bytes | None = None  # of a block that another sequence is computing
        self.overtaken = 0

    @property
    def is_ready(self) -> bool:
        return not self._guide or self._guide.done()

    @property
    def guide(self) -> Guide | None:
        return self._guide.result() if self._guide else None

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def planned(self) -> int:
        return self.computed + self.in_flight

    @property
    def unseen(self) -> Run | None:
        """The next of its images that has to be encoded."""
        return first_unseen(self.image_runs, self.planned) if self.image_runs else None

    @property
    def unplanned(self) -> int:
        """The tokens that the next step could take."""
        return max(0, (run.start if (run := self.unseen) else len(self.tokens)) - self.planned)

    def whole_count(self, count: int) -> int:
        """A chunk can't end among tokens that see each other: it ends before them, or after."""
        if self.is_mutual:
            return self.unplanned
        for run in self.image_runs:
            if run.image.is_mutual and run.start < self.planned + count < run.stop:
                return (run.start if run.start > self.planned else run.stop) - self.planned
        return count

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def first_output_position(self) -> int:
        """The first position whose logits are still wanted. No cache hit may pass it."""
        if self.sampling.reading and self.sampling.reading.every_row:
            return sum(map(len, self.pooled_rows))
        scored = len(self.prompt_logprobs)
        if self.sampling.prompt_logprobs is not None and scored < self.prompt_length - 1:
            return scored
        return len(self.tokens) - 1

    @property
    def reusable_blocks(self) -> int:
        return self.first_output_position // BLOCK_TOKENS

    def append(self, token: int) -> Finish | None:
        self.alone = False
        self.tokens.append(token)
        extend_keys(self.keys, self.root, self.tokens, self._images)
        is_stop = token in self.sampling.stop_tokens
        if guide.accept(token, is_stop) if (guide := self.guide) else is_stop:
            return "stop"
        return "length" if self.generated >= self.sampling.max_tokens else None
