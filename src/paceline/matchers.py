"""llguidance, set up in the same way for the gateway's check of a grammar and a replica's use."""

import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from paceline.protocol import Lexicon

_LIMITS = LLParserLimits(verbose_errors=False)
_OUR_OWN_LINES = re.compile(r"^at \S+ |\n +\d+ \|.*|<non-verbose/>", re.DOTALL)  # quoted in errors


def load_lexicon(lexicon: Lexicon) -> LLTokenizer | None:
    """None for a kind of tokenizer that the library does not know. This holds the GIL."""
    try:
        return LLTokenizer(lexicon.tokenizer, eos_token=lexicon.end_tokens or None)
    except ValueError:
        return None


def new_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """It never raises: ask it for its error."""
    return LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)


def problem_of(matcher: LLMatcher) -> str:
    """Its error in a user's terms, or nothing."""
    if not (error := matcher.get_error()):
        return ""
    if error.startswith("NoExtension"):
        return "no text matches it"
    if error.startswith("panic"):
        return "it is too large"
    return " ".join(_OUR_OWN_LINES.sub("", error).split())
