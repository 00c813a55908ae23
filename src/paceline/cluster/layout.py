"""How a model's replicas are laid out."""

from dataclasses import dataclass

from paceline.cluster.router import Routing
from paceline.protocol import DiskOptions, Role, Shape, Transport


@dataclass(frozen=True)
class Layout:
    replicas: tuple[tuple[Role, Shape], ...] = (("both", Shape()),)
    threads: int | None = None  # a rank
    routing: Routing = "cache"
    transport: Transport = "auto"
    disk: DiskOptions | None = None
    ray_address: str | None = None
