"""The gateway's record of one choice of a request: all that it takes to resume it anywhere."""

import time
from array import array
from dataclasses import dataclass, field
from typing import Protocol

from paceline.errors import RequestError
from paceline.kv.keys import extend_keys
from paceline.models.peft import Adapter
from paceline.protocol import Image, Output, Sampling

_STRIKES_BEFORE_TRIAL = 2


class Listener(Protocol):
    def on_placed(self) -> None: ...

    def on_output(self, record: Record, output: Output) -> None: ...

    def abort(self, error: RequestError) -> None: ...


class TokenChain:
    """Tokens, the images among them, and the keys of their full blocks."""

    def __init__(
        self,
        root: bytes,
        tokens: array[int],
        images: tuple[Image, ...] = (),
        keys: list[bytes] | None = None,
    ) -> None:
        self.root, self.tokens, self.images, self.keys = root, tokens, images, keys or []
        extend_keys(self.keys, root, tokens, images)

    def followed_by(self, tokens: array[int]) -> TokenChain:
        if not tokens:
            return self
        return TokenChain(self.root, self.tokens + tokens, self.images, self.keys.copy())


@dataclass(eq=False)
class Record:
    prompt: TokenChain  # shared by the prompt's choices
    sampling: Sampling
    choice: int
    tenant: str
    listener: Listener
    adapter: Adapter | None = None
    output: array[int] = field(default_factory=lambda: array("i"))
    replica: str | None = None  # where the answer began
    found_tokens: int | None = None  # that others had or were computing when it was first placed
    cached_tokens: int = 0
    pulled_tokens: int = 0
    disk_tokens: int = 0  # of those pulled
    route: list[str] = field(default_factory=list)  # the replicas that it has been given to
    has_moved: bool = False
    ending: str | None = None
    first_output: float | None = None
    created: float = field(default_factory=time.monotonic)
    last_output: float | None = None
    # Since its last token:
    strikes: int = 0  # replicas that died while they had it
    convictions: int = 0  # those of them that were working on nothing else
    replans: int = 0  # times that blocks which it waited for did not come

    @property
    def is_suspect(self) -> bool:
        return self.strikes >= _STRIKES_BEFORE_TRIAL
