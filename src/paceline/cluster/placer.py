"""Starts attempts: where each runs, which blocks it waits for, and whom it pulls them from.

A burst on one prefix and a prefill/decode pair are the same thing here: an attempt whose first
blocks another is computing. Its member pulls them as they finish, and then computes the rest.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import msgspec

from paceline.cluster.adapters import LiveAdapters
from paceline.cluster.directory import Directory
from paceline.cluster.embeddings import EmbeddingCache
from paceline.cluster.member import Attempt, Member
from paceline.cluster.record import Record
from paceline.cluster.router import Router, Routing
from paceline.kv.groups import Window, names_needed, peak_blocks, resume_point
from paceline.kv.keys import BLOCK_TOKENS
from paceline.protocol import Cancel, Fetch, Name, Sampling, Submit

_WORTH_WAITING_BLOCKS = 2  # fewer are computed on the spot
_PATIENCE_SECONDS = 2.0  # for another request's next block, on top of the time to compute them
_IMAGE_SECONDS = 120  # more, for an image that is still to be encoded
_EXPECTED_OUTPUT_TOKENS = 256
_MAX_REPLANS = 2  # after which the decoder computes the prompt itself


class Placer:
    def __init__(self, windows: Sequence[Window], routing: Routing, clock: Callable[[], float]):
        self._windows, self._clock = windows, clock
        self.directory, self.embeddings = Directory(), EmbeddingCache()
        self._router = Router(routing, self.directory)
        self.members: list[Member] = []
        self.adapters = LiveAdapters(self.members)
        self.attempts: dict[Record, list[Attempt]] = {}  # any prefill, and then the answer
        self._waiting: dict[Attempt, None] = {}

    @property
    def waiting(self) -> int:
        return sum(not attempt.prefill_only for attempt in self._waiting)

    def place(self, record: Record, may_wait: bool, target: Member | None = None) -> bool:
        """There must be a member. False if it `may_wait`, and no decoder has room for it yet."""
        chain = record.prompt.followed_by(record.output)
        keys, length = chain.keys, len(chain.tokens)
        scores_prompt = record.sampling.prompt_logprobs is not None and not record.output
        pools_prompt = record.sampling.reading and record.sampling.reading.every_row
        limit = 0 if scores_prompt or pools_prompt else max(0, length - 1) // BLOCK_TOKENS
        stored, point = self._look_up(keys, limit, may_follow=not record.is_suspect)
        final_length = length + min(record.sampling.max_tokens, _EXPECTED_OUTPUT_TOKENS)
        new_blocks = peak_blocks(self._windows, final_length - point * BLOCK_TOKENS, 0)

        staying = [member for member in self.members if not member.is_leaving] or self.members
        prefillers = [member for member in staying if member.role == "prefill"]
        answerers = [member for member in staying if member.role != "prefill"]
        is_worth_it = limit - point >= _WORTH_WAITING_BLOCKS and record.replans <= _MAX_REPLANS
        is_split = bool(prefillers and answerers) and is_worth_it and not record.is_suspect
        if is_split and may_wait:
            # Blocks that came before their decoder had room would be evicted, and computed twice.
            answerers = [
                it for it in answerers if it.promised_blocks <= max(0, it.blocks - new_blocks)
            ]
            if not answerers:
                return False

        prefix = names_needed(self._windows, keys, point)
        target = target or self._router.for_answer(answerers or prefillers, prefix, length)
        answer = Attempt(record, target, chain, length, point, stored, prefill_only=False)
        answer.set_promised(new_blocks)
        self.attempts[record] = attempts = [answer]
        if is_split and target.role == "decode":
            member = self._router.for_prefill(prefillers, prefix, length)
            # An image's tokens may need its later ones, so those are not cut off.
            end = max([limit * BLOCK_TOKENS, *(image.runs[-1][1] for image in chain.images)])
            prefill = Attempt(record, member, chain, end, point, stored, True)
            attempts.insert(0, prefill)
            answer.point = limit
        if record.found_tokens is None:
            record.found_tokens = point * BLOCK_TOKENS
        for attempt in attempts:
            self._begin(attempt)
        return True

    def withdraw(self, record: Record) -> None:
        """End a record's attempts. Call `settle` afterwards."""
        for attempt in self.attempts.pop(record, []):
            self.end(attempt)

    def end(self, attempt: Attempt) -> None:
        self.note_computed(attempt)
        attempt.set_promised(0)
        self._waiting.pop(attempt, None)
        attempt.member.attempts.pop(attempt.id, None)
        attempt.member.send(Cancel(attempt.id))

    def note_computed(self, attempt: Attempt) -> None:
        self.directory.drop_claims(attempt)
        attempt.set_queued(0)

    def settle(self) -> None:
        """Move waiting attempts on, after blocks were stored or claims dropped, or time passed."""
        while stranded := [it for it in list(self._waiting) if not self._advance(it)]:
            for record in dict.fromkeys(attempt.record for attempt in stranded):
                target = self.attempts[record][-1].member
                record.replans += 1
                self.withdraw(record)
                self.place(record, may_wait=False, target=target)

    def _look_up(self, keys: list[bytes], limit: int, may_follow: bool) -> tuple[int, int]:
        """How many leading blocks are stored somewhere, and how many will be."""
        directory = self.directory
        stored = resume_point(self._windows, limit, lambda group, i: (group, keys[i]) in directory)
        coming = next((i for i in range(stored, limit) if not directory.claimant(keys[i])), limit)
        return stored, coming if may_follow and coming - stored >= _WORTH_WAITING_BLOCKS else stored

    def _begin(self, attempt: Attempt) -> None:
        attempt.member.attempts[attempt.id] = attempt
        attempt.set_queued(attempt.length - attempt.point * BLOCK_TOKENS)
        if not attempt.record.is_suspect:
            own_keys = attempt.chain.keys[attempt.point : attempt.length // BLOCK_TOKENS]
            self.directory.claim(attempt, own_keys)
        self._waiting[attempt] = None
        self._extend_deadline(attempt)
        self._advance(attempt)

    def _advance(self, attempt: Attempt) -> bool:
        """Fetch what has become ready, and submit once all is. False if a block is not coming."""
        keys, before = attempt.chain.keys, attempt.ready
        while attempt.ready < attempt.point and not self._is_pending(keys[attempt.ready]):
            attempt.ready += 1
        if attempt.ready > before:
            self._extend_deadline(attempt)
        names = names_needed(self._windows, keys, attempt.point, attempt.fetched, attempt.ready)
        if not all(name in self.directory for name in names):
            return False
        attempt.fetched = attempt.ready
        is_due = attempt.ready == attempt.point or self._is_out_of_patience(attempt)
        self._fetch(attempt, names, is_due)
        if is_due:
            self._submit(attempt)
        return True

    def _is_pending(self, key: bytes) -> bool:
        is_stored = all((group, key) in self.directory for group in range(len(self._windows)))
        return not is_stored and self.directory.claimant(key) is not None

    def _extend_deadline(self, attempt: Attempt) -> None:
        computing = (
            (attempt.point - attempt.ready) * BLOCK_TOKENS / attempt.member.tokens_per_second
        )
        images = self.embeddings.lacking(attempt.chain.images, attempt.ready * BLOCK_TOKENS)
        attempt.deadline = self._clock() + _PATIENCE_SECONDS + computing + images * _IMAGE_SECONDS

    def _is_out_of_patience(self, attempt: Attempt) -> bool:
        # To a decoder a prefill is worth any queue, which ends with an answer or a dead replica.
        first = self.attempts[attempt.record][0]
        leader = first if first.prefill_only and not first.answered else None
        leader = leader or self.directory.claimant(attempt.chain.keys[attempt.ready])
        awaits_prefill = leader is not None and leader.prefill_only and not attempt.prefill_only
        return not awaits_prefill and self._clock() > attempt.deadline

    def _fetch(self, attempt: Attempt, names: list[Name], is_last: bool) -> None:
        own, source = attempt.member, None
        by_source: dict[Member, list[Name]] = defaultdict(list, {own: []})
        for name in names:
            if self.directory.holds(own, name):
                source = own
            elif source is None or not self.directory.holds(source, name):
                source = min(self.directory.holders(name), key=lambda it: it.queued_tokens)
            by_source[source].append(name)
        if len(by_source) > 1 or not is_last:  # or else there is nothing to keep its own blocks for
            for source, held in by_source.items():
                if held:
                    attempt.sources.add(source)
                    own.send(Fetch(attempt.id, held, None if source is own else source.peer))

    def _submit(self, attempt: Attempt) -> None:
        record, chain, sampling = attempt.record, attempt.chain, attempt.record.sampling
        prompt_length = len(record.prompt.tokens)
        if attempt.prefill_only:
            sampling, prompt_length = Sampling(max_tokens=0), attempt.length
        elif record.output:
            sampling = msgspec.structs.replace(sampling, prompt_logprobs=None)
        del self._waiting[attempt]
        attempt.submitted = True
        attempt.member.send(
            Submit(
                attempt.id,
                chain.tokens[: attempt.length].tobytes(),
                prompt_length,
                sampling,
                record.choice,
                chain.root,
                record.tenant,
                lease=attempt.prefill_only,
                alone=record.is_suspect,
                adapter=self.adapters.slot_of(record.adapter),
                images=chain.images,
                embeddings=self.embeddings.needed(chain.images, attempt.ready * BLOCK_TOKENS),
            )
        )
