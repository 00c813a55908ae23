"""One of a deployment's replicas: it is started, and started again whenever it dies."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NoReturn

from paceline.cluster.launchers.base import Crew, Post
from paceline.cluster.life import Life, Owner
from paceline.errors import NoRoomError, StartupError
from paceline.protocol import Load, Role, Shape, Status

log = logging.getLogger("paceline")

_FIRST_BACK_OFF_SECONDS, _LONGEST_BACK_OFF_SECONDS = 0.5, 30


class Replica:
    def __init__(self, name: str, role: Role, shape: Shape, hire: Callable[[], Crew]) -> None:
        self.name, self.role, self.shape, self._hire = name, role, shape, hire
        self._crew: Crew | None = hire()
        self._life: Life | None = None
        self._restarts = 0
        self._last_error: str | None = None

    @property
    def state(self) -> Literal["loading", "ready", "restarting"]:
        life = self._life
        if life and life.member:
            return "restarting" if life.has_ended else "ready"
        return "restarting" if self._last_error else "loading"

    async def run(
        self,
        folder: Path,
        order_for: Callable[[int, Post], Load],
        owner: Owner,
        on_restart: Callable[[], None],
    ) -> NoReturn:
        """Raises StartupError if the first start fails. Later ones are tried for ever."""
        back_off = 0.0
        while True:
            try:
                reason = await self._live(folder, order_for, owner)
            except NoRoomError as error:
                if self.state == "loading":
                    raise
                if str(error) != self._last_error:
                    log.warning("%s is waiting: %s", self.name, error)
                self._last_error = str(error)
                continue
            if self.state == "loading":
                raise StartupError(reason)
            was_useful = self._life and self._life.was_useful
            back_off = 0 if was_useful else max(_FIRST_BACK_OFF_SECONDS, 2 * back_off)
            back_off = min(back_off, _LONGEST_BACK_OFF_SECONDS)
            self._life, self._last_error = None, reason
            log.warning("%s is lost: %s. Restarting it in %g s.", self.name, reason, back_off)
            await asyncio.sleep(back_off)
            self._restarts += 1
            on_restart()

    def tick(self) -> None:
        if self._life:
            self._life.tick()

    def hang_up(self) -> None:
        if self._life:
            self._life.hang_up()

    def stop(self, grace_seconds: float) -> list[int | None]:
        """This blocks."""
        crew, self._crew = self._crew, None
        return crew.stop(grace_seconds) if crew else []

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
            "threads": min((post.threads for post in posts), default=0),
            "restarts": self._restarts,
            "last_error": self._last_error,
            "running": status.running,
            "waiting": status.waiting,
            "assigned": len(life.member.attempts) if life and life.member else 0,
            "blocks_total": life.member.blocks if life and life.member else 0,
            "blocks_in_use": status.blocks_in_use,
        }

    async def _live(
        self, folder: Path, order_for: Callable[[int, Post], Load], owner: Owner
    ) -> str:
        """Return why this life ended."""
        try:
            self._crew = self._crew or self._hire()
            posts = await self._crew.assemble(folder)
        except NoRoomError:
            raise
        except StartupError as error:
            await asyncio.to_thread(self.stop, 0)
            return str(error)
        self._life = life = Life(self.name, self.role, posts, owner)
        await life.run(order_for)
        return life.explain(await asyncio.to_thread(self.stop, 0 if life.reason else 1))
