"""The server's models: what each name stands for, and the record that brings them back."""

import asyncio
import logging

from cachetools import LRUCache

from paceline import heap
from paceline.api.hosting.hosted import Hosted, Premises
from paceline.api.hosting.served import Served
from paceline.api.hosting.spec import Counts, ModelSpec
from paceline.api.hosting.state import StateFolder, Stored
from paceline.errors import RequestError, StartupError, one_line
from paceline.models.peft import Adapter

log = logging.getLogger("paceline")

STOP_SECONDS = 10  # for a stopped model's requests to end
_FIRST_CACHE_SHARE, _LAUNCHED_CACHE_SHARE = 0.5, 0.25  # a launched one leaves room for others
_EMPTY = "no model is served; `paceline launch MODEL` adds one"
_SHUTTING_DOWN = "the server is shutting down"


class Catalog:
    def __init__(self, premises: Premises, state: StateFolder) -> None:
        self.premises, self._state = premises, state
        self.models: dict[str, Hosted] = {}
        self.first: Hosted | None = None  # the command line's, which is not recorded
        self.failures: LRUCache[str, str] = LRUCache(64)  # of launches, for those who ask later
        self._recorded: dict[str, Stored] = {}
        self._is_closed = False

    def open(self, first: ModelSpec | None) -> None:
        """Begin to load that model, and those that were launched before."""
        if self._state.is_ours:
            self._recorded = {it.launch.name: it for it in self._state.read_models()}
        if first:
            self.first = self._begin(Hosted(first, self.premises, _FIRST_CACHE_SHARE))
        for spec, cache_bytes in ((it.launch, it.cache_bytes) for it in self._recorded.values()):
            if self._taken(spec):
                log.warning("%s is not brought back: the command line takes its name.", spec.name)
            else:
                self._begin(Hosted(spec, self.premises, _LAUNCHED_CACHE_SHARE, cache_bytes))

    def launch(self, spec: ModelSpec) -> Hosted:
        if self._is_closed:
            raise RequestError(_SHUTTING_DOWN, status=503)
        if not self._state.is_ours:
            raise RequestError(self._state.problem, status=409)
        if name := self._taken(spec):
            raise RequestError(f"the name {name!r} is taken", status=409, code="model_exists")
        self.failures.pop(spec.name, None)
        return self._begin(
            Hosted(spec.anchored(), self.premises, _LAUNCHED_CACHE_SHARE), is_new=True
        )

    async def scale(self, name: str, counts: Counts) -> None:
        self.find(self.hosted(name).name)
        hosted = self.models[name]
        await outcome(hosted.change(hosted.scale(counts, lambda: self._note_change(hosted))))

    async def stop(self, name: str) -> None:
        if name in self._recorded and name not in self.models:  # the command line took its name
            return self._forget(name)
        if (hosted := self.hosted(name)).state == "stopping":
            raise RequestError(f"{name} is being stopped", status=409)
        if name in self._recorded and hosted is not self.first:
            self._forget(name)
        await hosted.stop(STOP_SECONDS, RequestError(f"{name} was stopped", status=503))
        self.models.pop(name, None)
        self.first = None if hosted is self.first else self.first
        log.info("Stopped %s.", name)
        asyncio.get_running_loop().call_later(1, heap.settle)

    async def close(self) -> None:
        self._is_closed, models, self.models = True, self.models.values(), {}
        error = RequestError(_SHUTTING_DOWN, status=503)
        await asyncio.gather(*(it.stop(0, error) for it in models), return_exceptions=True)

    def hosted(self, name: str) -> Hosted:
        if name not in self.models:
            raise self._unknown(name)
        return self.models[name]

    def find(self, name: str | None, task: str | None = None) -> Served:
        """With no name: the only model, or the only one for `task`, or else the first."""
        name = name or self._default(task)
        if not (hosted := self._owner(name)):
            raise self._unknown(name)
        if hosted.state in ("failed", "stopping"):
            raise RequestError(f"{name} is not served: its state is {hosted.state}", status=503)
        if hosted.state != "ready":
            raise RequestError("the model is still loading", status=503, code="model_loading")
        return hosted.served[name]

    def listed(self) -> list[Served]:
        """Those that can answer."""
        return [
            it for own in self.models.values() if own.state == "ready" for it in own.served.values()
        ]

    def add_adapter(
        self, base: str, name: str, adapter: Adapter, path: str, replaces: bool
    ) -> None:
        hosted, owner = self.models[self.find(base).deployment.name], self._owner(name)
        if owner and not (replaces and owner is hosted and name != hosted.name):
            raise StartupError(f"the name {name!r} is taken; load_inplace replaces an adapter")
        hosted.add_adapter(name, adapter, path)
        self._note_change(hosted)

    def remove_adapter(self, name: str) -> None:
        if name in self.models or not (hosted := self._owner(name)):
            message = f"no adapter is named {name!r}"
            raise RequestError(message, status=404, code="model_not_found", param="lora_name")
        self.find(name)
        hosted.remove_adapter(name)
        self._note_change(hosted)

    def _begin(self, hosted: Hosted, is_new: bool = False) -> Hosted:
        self.models[hosted.name] = hosted
        hosted.starting = hosted.change(self._start(hosted, is_new))
        return hosted

    async def _start(self, hosted: Hosted, is_new: bool) -> None:
        try:
            if self.first and self.first is not hosted:  # which takes its share of the memory first
                await asyncio.wait([self.first.starting])
            await hosted.start()
            if is_new:
                self._remember(hosted)
        except Exception as error:
            if not isinstance(error, StartupError | RequestError):
                log.exception("Starting %s met an internal error.", hosted.name)
            await hosted.release(RequestError(f"{hosted.name} failed to start", status=503))
            hosted.state, hosted.error, hosted.total_bytes = "failed", one_line(error), 0
            if hosted is not self.first:
                log.warning("%s failed to start: %s", hosted.name, hosted.error)
            # One that was served before stays recorded: its disk may only be unmounted.
            if is_new and hosted.name not in self._recorded:
                self.failures[hosted.name] = hosted.error
                self.models.pop(hosted.name, None)
        else:
            heap.settle()
            hosted.announce()

    def _note_change(self, hosted: Hosted) -> None:
        if hosted is not self.first and hosted.state == "ready":
            try:
                self._remember(hosted)
            except StartupError as error:
                message = f"it is changed, but only until a restart: {error}"
                raise RequestError(message, status=500) from error

    def _remember(self, hosted: Hosted) -> None:
        stored = Stored(launch=hosted.spec, cache_bytes=hosted.cache_bytes)
        self._record(self._recorded | {hosted.name: stored})

    def _forget(self, name: str) -> None:
        self._record({own: it for own, it in self._recorded.items() if own != name})

    def _record(self, specs: dict[str, Stored]) -> None:
        self._state.write_models(specs.values())
        self._recorded = specs

    def _owner(self, name: str) -> Hosted | None:
        adapted = (it for it in self.models.values() if name in it.spec.lora_modules)
        return self.models.get(name) or next(adapted, None)

    def _taken(self, spec: ModelSpec) -> str | None:
        """A model that failed to come back may be launched again."""
        for name in (spec.name, *spec.lora_modules):
            if (owner := self._owner(name)) and (owner.name, owner.state) != (spec.name, "failed"):
                return name
        return None

    def _default(self, task: str | None) -> str:
        fitting = [it.name for it in self.listed() if not it.adapter and task in (None, it.task)]
        if self.first and (self.first.name in fitting or self.first.state != "ready"):
            return self.first.name
        if len(choices := fitting or list(self.models)) == 1:
            return choices[0]
        if not choices:
            raise RequestError(_EMPTY, status=404, code="model_not_found", param="model")
        raise RequestError(f"say which model: {', '.join(choices)}", param="model")

    def _unknown(self, name: str) -> RequestError:
        names = [it for own in self.models.values() for it in (own.name, *own.spec.lora_modules)]
        others = f"these are: {', '.join(names)}" if names else _EMPTY
        message = f"the model {name!r} is not served here; {others}"
        return RequestError(message, status=404, code="model_not_found", param="model")


async def outcome(change: asyncio.Task[None]) -> None:
    await asyncio.wait([change])
    if change.cancelled():
        raise RequestError("the model was stopped meanwhile", status=409)
    change.result()
