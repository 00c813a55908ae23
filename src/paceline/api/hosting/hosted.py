"""One model's stay on the server: fetched, loaded, scaled, given adapters, and stopped."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from paceline.api.hosting.preflight import least_held, require_servable
from paceline.api.hosting.served import Served, ServedModel
from paceline.api.hosting.served_pipeline import ServedPipeline
from paceline.api.hosting.spec import Counts, ModelSpec
from paceline.api.hosting.text_side import TextSide
from paceline.cluster.cores import Cores
from paceline.cluster.deployment import Deployment
from paceline.cluster.launchers.base import Launcher
from paceline.cluster.launchers.local import LocalLauncher, Machine
from paceline.cluster.layout import Layout
from paceline.cluster.quota import Quota
from paceline.cluster.tasks import wait_while
from paceline.errors import RequestError, StartupError, explained
from paceline.host import available_memory, format_size, require_extra, require_memory, usable_cores
from paceline.models.folder import LIBRARY_LOCK
from paceline.models.hub import locate, locate_adapter
from paceline.models.peft import Adapter, read_adapter
from paceline.models.pipeline_folder import is_pipeline
from paceline.vllm_engine.support import require_supported_vllm, with_room_for

log = logging.getLogger("paceline")
type State = Literal["starting", "downloading", "loading", "ready", "stopping", "failed"]


@dataclass(frozen=True)
class Premises:
    """What all of a server's models share."""

    url: str
    tenants: set[str]
    device: str
    trust_remote_code: bool
    ray_address: str | None
    machine: Machine = field(default_factory=Machine)
    cores: Cores = field(default_factory=lambda: Cores(usable_cores()))


class Hosted:
    starting: asyncio.Task[None]  # its catalog's

    def __init__(
        self,
        spec: ModelSpec,
        premises: Premises,
        cache_share: float,
        usual_cache: int | None = None,
    ) -> None:
        self.spec, self.name, self._premises = spec, spec.name, premises
        self._engine = spec.engine_options(premises.device, premises.trust_remote_code)
        ray_address, is_vllm = premises.ray_address, spec.engine == "vllm"
        if is_vllm and any(shape.pp > 1 for _, shape in spec.duties):
            self._engine, ray_address = replace(self._engine, ray_address=ray_address), None
        self._layout = Layout(
            spec.duties,
            spec.threads,
            spec.routing,
            spec.kv_transport,
            spec.disk,
            ray_address,
            cache_share,
            usual_cache,
            starts_own_ranks=is_vllm,
        )
        self.deployment: Deployment | None = None
        self.served: dict[str, Served] = {}  # once it answers: itself, and under each adapter
        self.state: State = "starting"
        self.done_bytes = self.total_bytes = 0  # of its download, and then of its load
        self.error: str | None = None
        self.on_progress: Callable[[str, int, int], None] = lambda state, done, total: None
        self._scaling = asyncio.Lock()
        self._changes: set[asyncio.Task[None]] = set()

    @property
    def cache_bytes(self) -> int:
        """A replica's, on average."""
        replicas = self.served[self.name].deployment.replicas
        return sum(it.cache_bytes for it in replicas) // len(replicas)

    def change(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Do what `stop` has to interrupt."""
        self._changes.add(task := asyncio.create_task(work))
        task.add_done_callback(self._changes.discard)
        return task

    async def start(self) -> None:
        """If it raises, call `release`."""
        spec, premises, engine = self.spec, self._premises, self._engine
        launcher, quota = self._launcher(), Quota(spec.max_num_queued_reqs, premises.tenants)
        adapters = {name: await fetch_adapter(path) for name, path in spec.lora_modules.items()}
        if engine.engine == "vllm" and adapters:
            engine = with_room_for(engine, adapters.values())
        deployment = Deployment(self.name, engine, self._layout, launcher, quota, premises.cores)
        self.deployment = deployment
        deployment.begin()
        await launcher.open()
        self._folder = folder = await self._fetch(launcher.is_local)
        self._note_progress("loading", 0, 0)
        text = None if is_pipeline(folder) else await asyncio.to_thread(self._read_text_side)
        deployment.on_progress = partial(self._note_progress, "loading")
        await deployment.start(folder, text.lexicon if text else None)
        self.served[self.name] = (
            ServedModel(text, deployment) if text else ServedPipeline(deployment)
        )
        for name, adapter in adapters.items():
            with explained(f"the adapter {name} can't be used"):
                self.add_adapter(name, adapter, spec.lora_modules[name])

    def announce(self) -> None:
        self.state, self.done_bytes, self.total_bytes = "ready", 0, 0
        facts = self.served[self.name].deployment.facts
        precision = " and ".join(filter(None, [facts.dtype, self.spec.quantization]))
        details = f"{precision} on {facts.device}"
        if not facts.easel:
            cache = format_size(facts.kv_cache_bytes)
            details += f", a context of {facts.max_model_len} tokens, {cache} of KV cache"
        if (replicas := len(self.spec.duties)) > 1:
            details += f" in each of {replicas} replicas"
        log.info("Serving %s at %s/v1 (%s)", self.name, self._premises.url, details)

    async def scale(self, counts: Counts, on_scaled: Callable[[], None]) -> None:
        async with self._scaling:
            wanted = self.spec.scaled(counts)
            await asyncio.to_thread(
                require_servable, wanted, self._premises.trust_remote_code, self._folder
            )
            await self.served[self.name].deployment.scale(wanted.duties)
            self.spec = self.spec.scaled(counts)  # its adapters may have changed meanwhile
            log.info("Scaled %s to %s.", self.name, counts.model_dump(exclude_defaults=True))
            on_scaled()

    async def stop(self, patience_seconds: float, error: RequestError) -> None:
        """Requests that have not ended in that time get `error`."""
        self.state = "stopping"
        for task in self._changes:
            task.cancel()
        await asyncio.gather(*self._changes, return_exceptions=True)
        await wait_while(
            lambda: bool(self.deployment and self.deployment.is_busy), patience_seconds
        )
        await self.release(error)

    async def release(self, error: RequestError) -> None:
        base, self.served = self.served.get(self.name), {}
        if isinstance(base, ServedModel):
            base.grammars.close()
        if self.deployment:
            await self.deployment.close(error)
            self.deployment = None

    def add_adapter(self, name: str, adapter: Adapter, path: str) -> None:
        """It replaces one of that name. Requests under way keep the one that they began with."""
        base = self.served[self.name]
        assert isinstance(base, ServedModel)
        deployment = base.deployment
        adapter.require_fit(self.spec.model, deployment.facts)
        # Each replica holds it as it arrives, and then packed.
        copies = 3 * len(deployment.replicas) if deployment.launcher.is_local else 1
        require_memory(copies * adapter.size, "the adapter's copies", available_memory())
        deployment.dispatcher.adapters.hold(adapter)
        if name in self.served:
            self.remove_adapter(name)
        self.served[name] = base.adapted(name, adapter)
        self._set_adapters(self.spec.lora_modules | {name: path})

    def remove_adapter(self, name: str) -> None:
        model = self.served.pop(name)
        assert model.adapter
        model.deployment.dispatcher.adapters.release(model.adapter)
        self._set_adapters({own: it for own, it in self.spec.lora_modules.items() if own != name})

    def _set_adapters(self, paths: dict[str, str]) -> None:
        self.spec = self.spec.model_copy(update={"lora_modules": paths})

    def _launcher(self) -> Launcher:
        if self._layout.transport == "nixl":
            require_extra(
                "nixl", "nixl", "--kv-transport nixl needs NIXL (not yet built for Python 3.15)"
            )
        if not self._layout.ray_address:
            if self.spec.engine == "vllm":
                require_supported_vllm()
            return LocalLauncher(self._layout, self._premises.machine)
        from paceline.cluster.launchers.ray import RayLauncher

        held = least_held(self._engine, is_local=False)
        return RayLauncher(self._layout, self.spec.model, held, self._engine.device)

    async def _fetch(self, is_local: bool) -> Path:
        spec, loop = self.spec, asyncio.get_running_loop()
        check = partial(require_servable, spec, self._premises.trust_remote_code)

        def on_bytes(done: int, total: int) -> None:
            if self.state == "stopping":
                raise StartupError("the download was cancelled")
            loop.call_soon_threadsafe(self._note_progress, "downloading", done, total)

        held = least_held(self._engine, is_local) if is_local else 0
        own = ThreadPoolExecutor(1, "download")  # long ones would fill the loop's few threads
        try:
            return await loop.run_in_executor(
                own, locate, spec.model, spec.revision, held, check, on_bytes
            )
        finally:
            own.shutdown(wait=False)

    def _read_text_side(self) -> TextSide:
        with LIBRARY_LOCK:
            return TextSide(self._folder, self.spec.chat_template, self._engine)

    def _note_progress(self, state: State, done: int, total: int) -> None:
        if self.state in ("starting", "downloading", "loading"):
            # Replicas that share the weights read almost none.
            self.done_bytes = max(done, self.done_bytes * (state == self.state))
            self.state, self.total_bytes = state, total
            self.on_progress(state, self.done_bytes, total)


async def fetch_adapter(path: str) -> Adapter:
    return await asyncio.to_thread(lambda: read_adapter(locate_adapter(path)))
