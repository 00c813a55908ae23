"""The worker of Paceline's own engine."""

from paceline.engine.engine import Engine
from paceline.engine.guide import Guides
from paceline.engine.sequence import Sequence
from paceline.protocol import Heartbeat, Holding, Load, Report, SetAdapter, Submit, Trial, Tune
from paceline.replica.link import GatewayLink
from paceline.replica.team import Team
from paceline.replica.worker import Worker


class NativeWorker(Worker):
    def __init__(
        self,
        link: GatewayLink,
        engine: Engine,
        team: Team,
        holdings: tuple[Holding, ...],
        order: Load,
    ) -> None:
        assert order.lexicon
        super().__init__(link, engine.scheduler, engine.facts, team, holdings, order)
        self._engine, self._guides = engine, Guides(order.lexicon, link.inbox.put)
        link.on_tune, link.pulse = (
            self._tune,
            lambda: Heartbeat(engine.stage.progress() + self._turns),
        )
        engine.on_trial = lambda attempt: link.send(Trial(attempt))
        engine.encoder.wake = lambda: link.inbox.put(None)

    def _tune(self, order: Tune) -> None:
        self._engine.stage.ops.use_threads(order.threads)
        self._engine.pacer.gentle = order.role == "decode"

    def _tokens_per_second(self) -> float:
        return self._engine.pacer.tokens_per_second

    def _sequence(self, request: Submit) -> Sequence:
        return Sequence(request, self._guides.start(request), self._engine.sights)

    def _set_adapter(self, order: SetAdapter) -> None:
        self._team.tell(order)
        self._engine.stage.set_adapter(order)

    def _step_engine(self) -> Report:
        return self._engine.step()

    def _can_go_on(self, last: Report) -> bool:
        return bool(
            (last.computed_tokens and self._engine.has_work) or self._engine.encoder.current
        )

    def _use_idle_moment(self) -> bool:
        return self._engine.stage.use_idle_moment()
