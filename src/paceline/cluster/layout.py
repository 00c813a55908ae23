"""How a model's replicas are laid out."""

from dataclasses import dataclass

import msgspec

from paceline.cluster.router import Routing
from paceline.host import REPLICA_BYTES, available_memory, require_memory, usable_cores
from paceline.protocol import EngineOptions, Role, Transport


@dataclass(frozen=True)
class Layout:
    roles: tuple[Role, ...] = ("both",)
    threads: int | None = None  # a replica
    routing: Routing = "cache"
    transport: Transport = "auto"
    disk_folder: str | None = None
    disk_bytes: int = 0

    def divide(self, engine: EngineOptions) -> list[EngineOptions]:
        """Each replica's options, with its share of this host's cores and memory."""
        count, memory = len(self.roles), available_memory()
        require_memory(count * REPLICA_BYTES, "the replicas' processes", memory)
        share, spare = divmod(usable_cores(), count)
        return [
            msgspec.structs.replace(
                engine,
                role=role,
                threads=self.threads or max(1, share + (index < spare)),
                replicas=count,
                memory=memory,
            )
            for index, role in enumerate(self.roles)
        ]
