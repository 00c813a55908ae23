"""One of a deployment's replicas: it is started, and started again whenever it dies."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn, Protocol

from paceline.cluster.launchers.base import Crew, Post
from paceline.cluster.life import Life, Owner
from paceline.cluster.member import Member
from paceline.errors import NoRoomError, StartupError
from paceline.protocol import Facts, Load, Status, Tune
from paceline.settings import Role, Shape

log = logging.getLogger("paceline")

_FIRST_BACK_OFF_SECONDS, _LONGEST_BACK_OFF_SECONDS = 0.5, 30


class Employer(Owner, Protocol):
    def order_for(self, replica: Replica, rank: int, post: Post) -> Load: ...

    def on_restart(self) -> None: ...


class Replica:
    def __init__(
        self, model: str, name: str, role: Role, shape: Shape, hire: Callable[[], Crew]
    ) -> None:
        self._title = f"{name} of {model}"
        self.name, self.role, self.shape, self._hire = name, role, shape, hire
        self._crew: Crew | None = None
        self._life: Life | None = None
        self._restarts = 0
        self._last_error: str | None = None
        self.threads = 1  # a rank's
        self.cache_bytes = 0
        self._task: asyncio.Task[NoReturn] | None = None
        self._joined: asyncio.Future[Facts] = asyncio.get_running_loop().create_future()

    @property
    def is_alive(self) -> bool:
        return self._life is not None

    @property
    def member(self) -> Member | None:
        return self._life.member if self._life and not self._life.has_ended else None

    @property
    def state(self) -> Literal["loading", "ready", "restarting", "draining"]:
        if member := self.member:
            return "draining" if member.is_leaving else "ready"
        return "restarting" if self._joined.done() else "loading"

    def begin(self) -> None:
        self._crew = self._hire()

    async def start(self, folder: Path, owner: Employer) -> Facts:
        """Return once it serves. From then on it is kept alive until it is retired."""
        self._task = asyncio.create_task(self._run(folder, owner))
        ends: list[asyncio.Future[Any]] = [self._task, self._joined]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        return self._joined.result() if self._joined.done() else self._task.result()

    def tune(self, role: Role, threads: int) -> None:
        if (role, threads) != (self.role, self.threads):
            self.role, self.threads = role, threads
            self._send_tuning()

    async def retire(self, grace_seconds: float) -> None:
        if self._life:
            self._life.end("it was retired")
        if self._task:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)
        await self._stop(grace_seconds)

    async def _run(self, folder: Path, owner: Employer) -> NoReturn:
        """Raises StartupError if the first start fails. Later ones are tried for ever."""
        back_off = 0.0
        while True:
            try:
                reason = await self._live(folder, owner)
            except NoRoomError as error:
                if self.state == "loading":
                    raise
                if str(error) != self._last_error:
                    log.warning("%s is waiting: %s", self._title, error)
                self._last_error = str(error)
                continue
            if self.state == "loading":
                raise StartupError(reason)
            was_useful = self._life and self._life.was_useful
            back_off = 0 if was_useful else max(_FIRST_BACK_OFF_SECONDS, 2 * back_off)
            back_off = min(back_off, _LONGEST_BACK_OFF_SECONDS)
            self._life, self._last_error = None, reason
            log.warning("%s is lost: %s. Restarting it in %g s.", self._title, reason, back_off)
            await asyncio.sleep(back_off)
            self._restarts += 1
            owner.on_restart()

    def tick(self) -> None:
        if self._life:
            self._life.tick()

    def describe(self) -> dict[str, Any]:
        life = self._life
        posts = [rank.post for rank in life.ranks] if life else []
        status = life.status if life else Status()
        return {
            "id": self.name,
            "role": self.role,
            "state": self.state,
            "tensor_parallel_size": self.shape.tp,
            "pipeline_parallel_size": self.shape.pp,
            "pids": self._crew.pids if self._crew else [],
            "hosts": [post.host for post in posts],
            "threads": self.threads if posts else 0,
            "restarts": self._restarts,
            "last_error": self._last_error,
            "running": status.running,
            "waiting": status.waiting,
            "assigned": len(life.member.attempts) if life and life.member else 0,
            "blocks_total": life.member.blocks if life and life.member else 0,
            "blocks_in_use": status.blocks_in_use,
        }

    async def _live(self, folder: Path, owner: Employer) -> str:
        """Return why this life ended."""
        try:
            self._crew = self._crew or self._hire()
            posts = await self._crew.assemble(folder)
        except NoRoomError:
            raise
        except StartupError as error:
            await self._stop(0)
            return str(error)
        self.threads = min(it.threads or self.threads for it in posts)
        self._life = life = Life(self.name, self.role, posts, owner, self._on_ready)
        try:
            await life.run(partial(owner.order_for, self))
        except Exception:  # one model's fault must not end the others
            log.exception("The gateway failed on a message from %s.", self._title)
            life.end("the gateway failed on one of its messages")
        return life.explain(await self._stop(0 if life.reason else 1))

    def _on_ready(self, facts: Facts) -> None:
        self.cache_bytes = facts.kv_cache_bytes
        self._send_tuning()  # it may have changed during the start
        if not self._joined.done():
            self._joined.set_result(facts)

    def _send_tuning(self) -> None:
        if self._life and (member := self.member):
            member.role = self.role
            for rank in self._life.ranks:
                rank.send(Tune(self.role, rank.post.threads or self.threads))

    async def _stop(self, grace_seconds: float) -> list[int | None]:
        crew, self._crew = self._crew, None
        return await asyncio.to_thread(crew.stop, grace_seconds) if crew else []
