"""Guesses a stream's next tokens from what followed its last few earlier in its own text.

A guess only adds rows to a step. Each token is still drawn as it would have been, and a row is used
only if all guesses before it were right, so the answer never changes.
"""

from array import array
from collections.abc import Iterator

MAX_GUESSES = 64  # in a step
_LONGEST_MATCH = 12  # past which a longer one says no more
_SOUGHT = (4, 2, 1)  # lengths of a text's end
_PRIOR_WEIGHT = 3  # in trials
_MEMORY = 0.97  # of earlier trials, at each new one


class Guesser:
    """It learns how often a match of each length goes on, whether its guesses are used or not."""

    def __init__(self) -> None:
        self._seen = 0  # the text's length when it last looked
        self._source, self._match = 0, 0  # the guess's position, and the tokens alike before that
        self._trials = [float(_PRIOR_WEIGHT)] * (_LONGEST_MATCH + 1)
        self._hits = [_PRIOR_WEIGHT * it / (it + 4) for it in range(_LONGEST_MATCH + 1)]

    def guesses(self, tokens: array[int], least_chance: float) -> Iterator[int]:
        """While the chance that all so far are right is that high."""
        self._catch_up(tokens)
        chance, period = 1.0, len(tokens) - self._source
        for ahead in range(MAX_GUESSES if self._match else 0):
            match = min(self._match + ahead, _LONGEST_MATCH)
            if (chance := chance * self._hits[match] / self._trials[match]) < least_chance:
                return
            yield tokens[self._source + ahead % period]

    def _catch_up(self, tokens: array[int]) -> None:
        for position in range(self._seen, len(tokens) if self._match else 0):
            match, is_hit = (
                min(self._match, _LONGEST_MATCH),
                tokens[position] == tokens[self._source],
            )
            self._trials[match] = _MEMORY * self._trials[match] + 1
            self._hits[match] = _MEMORY * self._hits[match] + is_hit
            self._source, self._match = self._source + 1, (self._match + 1) * is_hit
            if not is_hit:
                break
        self._seen = len(tokens)
        if self._match < _SOUGHT[0]:
            self._source, self._match = _latest_match(tokens)


def _latest_match(tokens: array[int]) -> tuple[int, int]:
    """The position after an earlier place that is like the text's end, and for how many tokens."""
    text, size = tokens.tobytes(), tokens.itemsize
    for length in _SOUGHT:
        ending, stop = text[-length * size :], len(text) - size
        while (found := text.rfind(ending, 0, stop)) > 0 and found % size:
            stop = found + len(ending) - 1  # it lay across tokens
        if found >= 0:
            source, match = found // size + length, length
            while (
                match < min(source, _LONGEST_MATCH)
                and tokens[source - match - 1] == tokens[-match - 1]
            ):
                match += 1
            return source, match
    return 0, 0
