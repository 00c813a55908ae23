"""The gateway's record of one choice of a request."""

import itertools
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

from paceline.protocol import Output, Sampling

_ids = itertools.count()


@dataclass(eq=False)
class Record:
    prompt: "array[int]"  # shared by the prompt's choices
    sampling: Sampling
    choice: int
    tenant: str
    salt: str | None
    deliver: Callable[["Record", Output], None]
    id: int = field(default_factory=lambda: next(_ids))
    output: "array[int]" = field(default_factory=lambda: array("i"))
    replica: str | None = None
    cached_tokens: int = 0
    created: float = field(default_factory=time.monotonic)
    last_output: float | None = None
