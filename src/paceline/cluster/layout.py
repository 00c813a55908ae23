"""How a model's replicas are laid out."""

from dataclasses import dataclass
from typing import TypeAlias

from paceline.cluster.router import Routing
from paceline.protocol import DiskOptions, Role, Shape, Transport

Duty: TypeAlias = tuple[Role, Shape]  # of one replica


@dataclass(frozen=True)
class Layout:
    replicas: tuple[Duty, ...] = (("both", Shape()),)
    threads: int | None = None  # a rank
    routing: Routing = "cache"
    transport: Transport = "auto"
    disk: DiskOptions | None = None
    ray_address: str | None = None
    cache_share: float = 0.5  # of the memory that the weights leave
