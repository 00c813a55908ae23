"""Which tokens a sequence may take next. Its output decides that alone, so it can be replayed."""

import codecs
import functools
from array import array
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from llguidance import LLMatcher, LLTokenizer

from paceline.matchers import load_lexicon, new_matcher, problem_of
from paceline.protocol import Lexicon, Submit, ThinkingLimit

_REMEMBERED_GRAMMARS = 16


class Guide:
    def __init__(
        self, tokenizer: LLTokenizer, matcher: LLMatcher | None, limit: ThinkingLimit | None
    ) -> None:
        self._tokenizer, self._matcher, self._limit = tokenizer, matcher, limit
        self._end_tokens = frozenset(tokenizer.eos_tokens)
        self._thought: list[int] = []
        self._forced: deque[int] = deque()

    @property
    def error(self) -> str:
        return problem_of(self._matcher) if self._matcher else ""

    @property
    def is_complete(self) -> bool:
        """Only an end token can follow."""
        return bool(self._matcher and self._matcher.is_stopped())

    def mask(self) -> bytes | None:
        """A bit for each token, from the lowest. None allows all."""
        if self._forced:
            return (1 << self._forced[0]).to_bytes(self._forced[0] // 8 + 1, "little")
        return self._matcher.compute_bitmask() if self._matcher else None

    def accept(self, token: int, is_stop: bool) -> bool:
        """Whether the token ends the output, given whether the request says that it does."""
        if self._forced:
            self._forced.popleft()
        if matcher := self._matcher:
            if token in self._end_tokens:  # which may end only the thinking
                is_stop, self._limit = matcher.is_accepting(), None
            matcher.consume_token(token)
        if self._limit:
            self._thought.append(token)
            self.apply_limit()
        return is_stop

    def apply_limit(self) -> None:
        if not (limit := self._limit) or len(self._thought) < limit.tokens:
            return
        said = self._tokenizer.decode_bytes(self._thought)
        if codecs.utf_8_decode(said, "ignore", False)[1] < len(said):
            return  # a character is under way
        if said.lstrip().startswith(limit.opener):
            self._forced.extend(() if limit.closer in said else limit.closing_tokens)
        elif limit.opener.startswith(said.lstrip()):
            return  # it may yet begin to think
        self._limit = None


class Guides:
    """Makes them on threads, so that no step waits for a grammar."""

    def __init__(self, lexicon: Lexicon, on_ready: Callable[[object], None]) -> None:
        self._tokenizer, self._on_ready = load_lexicon(lexicon), on_ready
        self._threads = ThreadPoolExecutor(4, "grammar")
        self._compiled = functools.lru_cache(_REMEMBERED_GRAMMARS)(self._compile)

    def start(self, request: Submit) -> Future[Guide] | None:
        sampling = request.sampling
        if not self._tokenizer or not (sampling.grammar or sampling.thinking_limit):
            return None
        guide = self._threads.submit(self._make, self._tokenizer, request)
        guide.add_done_callback(self._on_ready)
        return guide

    def _make(self, tokenizer: LLTokenizer, request: Submit) -> Guide:
        grammar = request.sampling.grammar
        matcher = (
            self._compiled(tokenizer, request.tenant, grammar).deep_copy() if grammar else None
        )
        guide = Guide(tokenizer, matcher, request.sampling.thinking_limit)
        guide.apply_limit()
        for token in array("i", request.tokens)[request.prompt_length :]:
            guide.accept(token, False)
        return guide

    def _compile(self, tokenizer: LLTokenizer, tenant: str, grammar: str) -> LLMatcher:
        """Each tenant has its own, or one could learn another's schemas from timing."""
        return new_matcher(tokenizer, grammar)
