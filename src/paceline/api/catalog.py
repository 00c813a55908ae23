"""What the server's names stand for: its model, and that model under each adapter."""

import asyncio

from paceline.api.served import Served, ServedModel
from paceline.cluster.deployment import Deployment
from paceline.errors import RequestError, StartupError
from paceline.host import available_memory, require_memory
from paceline.models.hub import locate_adapter
from paceline.models.peft import Adapter, read_adapter

_MAX_NAME_LENGTH = 256


class Catalog:
    def __init__(self, deployment: Deployment, source: str) -> None:
        """`source` is the model's Hugging Face name or folder."""
        self.deployment, self._source = deployment, source
        self.model: Served | None = None  # from the moment that it can answer
        self._adapted: dict[str, ServedModel] = {}

    def find(self, name: str | None) -> Served:
        if name in self._adapted:
            return self._adapted[name]
        if self.model and name and name != self.deployment.name:
            message = f"the model {name!r} is not served here; {self.deployment.name!r} is"
            message += f", with the adapters {', '.join(self._adapted)}" if self._adapted else ""
            raise RequestError(message, status=404, code="model_not_found", param="model")
        if not self.model:
            raise RequestError("the model is still loading", status=503, code="model_loading")
        return self.model

    def listed(self) -> list[Served]:
        return [self.find(None), *self._adapted.values()]

    def add_adapter(self, base: ServedModel, name: str, adapter: Adapter, replaces: bool) -> None:
        """Requests under way keep the one that they began with."""
        if not name.isprintable() or not 0 < len(name) <= _MAX_NAME_LENGTH:
            raise StartupError(f"an adapter's name is 1 to {_MAX_NAME_LENGTH} printable characters")
        if name == base.name or (name in self._adapted and not replaces):
            raise StartupError(f"the name {name!r} is taken; load_inplace replaces an adapter")
        adapter.require_fit(self._source, self.deployment.facts.adaptable)
        # Each replica holds it as it arrives, and then packed.
        copies = 3 * self.deployment.replica_count if self.deployment.launcher.is_local else 1
        require_memory(copies * adapter.size, "the adapter's copies", available_memory())
        self.deployment.dispatcher.adapters.hold(adapter)
        if name in self._adapted:
            self.remove_adapter(name)
        self._adapted[name] = base.adapted(name, adapter)

    def remove_adapter(self, name: str) -> None:
        if not (model := self._adapted.pop(name, None)) or not model.adapter:
            message = f"no adapter is named {name!r}"
            raise RequestError(message, status=404, code="model_not_found", param="lora_name")
        self.deployment.dispatcher.adapters.release(model.adapter)


async def fetch_adapter(path: str) -> Adapter:
    return await asyncio.to_thread(lambda: read_adapter(locate_adapter(path)))
