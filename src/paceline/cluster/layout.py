"""How a model's replicas are laid out."""

from dataclasses import dataclass

from paceline.cluster.router import Routing
from paceline.settings import DiskOptions, Role, Shape, Transport

type Duty = tuple[Role, Shape]  # of one replica


@dataclass(frozen=True)
class Layout:
    replicas: tuple[Duty, ...] = (("both", Shape()),)
    threads: int | None = None  # a rank
    routing: Routing = "cache"
    transport: Transport = "auto"
    disk: DiskOptions | None = None
    ray_address: str | None = None
    cache_share: float = 0.5  # of the memory that the weights leave
    usual_cache: int | None = None  # for the first replicas, in place of that share
    starts_own_ranks: bool = False  # a replica is one process of ours, which starts its engine's

    def launched(self, shape: Shape) -> Shape:
        """Of a replica's ranks, those that a launcher starts."""
        return Shape() if self.starts_own_ranks else shape
