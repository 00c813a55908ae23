"""The real router, directory, intake, scheduler and pools, with simulated time and faults."""

import random
from array import array
from collections import Counter, deque

import pytest
from simulation import Simulation, next_token

from paceline.cluster.dispatcher import Dispatcher
from paceline.cluster.member import Member
from paceline.cluster.metrics import Metrics
from paceline.cluster.placer import Placer
from paceline.cluster.quota import Quota
from paceline.cluster.record import Record, TokenChain
from paceline.engine.scheduler import MAX_CHUNK
from paceline.engine.sequence import Sequence
from paceline.kv.groups import peak_blocks
from paceline.kv.keys import BLOCK_TOKENS
from paceline.protocol import Cancel, Fetch, Peer, Report, Sampling, Status, Submit
from paceline.replica.intake import Intake

POISON = 99


class Node:
    """A replica's process."""

    def __init__(self, world, name, role):
        self.world, self.engine = world, Simulation(world.blocks, world.windows, 8)
        self.pool = self.engine.scheduler.pool
        self.intake = Intake(self.engine.scheduler, self, None, world.clock)
        self.inbox, self.outbox, self.pulls = deque(), deque(), []
        self.member = Member(
            Peer(name, f"{name} {world.now}"), role, 1000, world.blocks, self.inbox.append
        )

    def allowance(self, origin, blocks):
        return None if self.world.fault(0.05) else 3

    def start(self, pull):
        self.pulls.append((self.world.now + (8 if self.world.fault(0.1) else 0), pull))

    def work(self):
        world = self.world
        while self.inbox and not world.fault(0.1):
            match message := self.inbox.popleft():
                case Submit():
                    self.intake.submit(Sequence(message), message.lease)
                case Fetch():
                    self.intake.fetch(message)
                case Cancel() if not world.fault(0.1):
                    self.intake.cancel(message.id)
        for due, pull in list(self.pulls):
            if due <= world.now:
                self.pulls.remove((due, pull))
                pull.arrived = list(
                    map(
                        self._copy,
                        [pull.origin] * len(pull.names),
                        pull.names,
                        pull.blocks,
                        strict=True,
                    )
                )
                self.intake.finish_pull(pull)
        self.intake.expire()
        scheduler = self.engine.scheduler
        suspects = {it for it in (scheduler.running | scheduler.waiting).values() if it.alone}
        plan = self.engine.step(world.random.choice([40, 200]))
        if any(POISON in it.tokens for it in plan):
            self.flush()
            self.member.trial = next((it.id for it in plan if it in suspects), None)
            return world.kill(self)
        outputs, self.engine.outputs = self.engine.outputs, []
        for output in outputs:
            self.intake.note_output(output)
        self.outbox.append(Report(outputs, Status(), 0, 0, *self.pool.take_changes()))
        if not world.fault(0.3):
            self.flush()

    def flush(self):
        while self.outbox:
            self.world.dispatcher.on_report(self.member, self.outbox.popleft())

    def _copy(self, peer, name, block):
        holder = next((it for it in self.world.nodes if it.member.peer == peer), None)
        place = holder and not self.world.fault(0.02) and holder.pool.locate(name)
        for slot in range(BLOCK_TOKENS):  # a failed pull may still have written
            self.engine.memory[block, slot] = (
                holder.engine.memory[place[0], slot] if place else "junk"
            )
        return bool(place)


class Asker:
    def __init__(self, world, prompt, max_tokens):
        self.prompt, self.tokens, self.ending = prompt, [], None
        self.record = Record(TokenChain(b"", array("i", prompt)), Sampling(max_tokens), 0, "", self)
        world.dispatcher.submit([self.record])

    def on_placed(self):
        assert self.record.replica

    def on_output(self, record, output):
        assert self.ending is None
        assert output.tokens == [next_token(self.prompt + self.tokens)]
        self.tokens += output.tokens
        self.ending = output.finish

    def abort(self, error):
        self.ending = error


class World:
    def __init__(self, roles, seed=0, windows=(None,), spare=500, routing="cache", faulty=False):
        self.random, self.now, self.faulty = random.Random(seed), 0.0, faulty
        self.windows, self.blocks = windows, peak_blocks(windows, 700, MAX_CHUNK) + spare
        self.placer, self.quota = (
            Placer(windows, routing, self.clock),
            Quota(1000, [""]),
        )
        self.dispatcher = Dispatcher(self.placer, self.quota, Metrics("m"), self.clock)
        self.nodes, self.askers = [], []
        self.restarts = [(0, f"replica-{index}", role) for index, role in enumerate(roles)]
        self.turn()

    def clock(self):
        return self.now

    def fault(self, chance):
        return self.faulty and self.random.random() < chance

    def ask(self, prompt, max_tokens=3):
        self.askers.append(Asker(self, prompt, max_tokens))
        return self.askers[-1]

    def kill(self, node):
        self.nodes.remove(node)
        self.restarts.append(
            (self.now + self.random.random() * 3, node.member.peer.name, node.member.role)
        )
        self.dispatcher.leave(node.member)

    def turn(self):
        self.now += 0.1
        for restart in [it for it in self.restarts if it[0] <= self.now]:
            self.restarts.remove(restart)
            self.nodes.append(Node(self, *restart[1:]))
            self.dispatcher.join(self.nodes[-1].member)
        for node in list(self.nodes):
            if self.fault(0.01):
                self.kill(node)
            elif not self.fault(0.2):
                node.work()
        self.dispatcher.tick()

    def finish(self):
        for _ in range(5000):
            self.turn()
            if all(asker.ending for asker in self.askers):
                return
        raise AssertionError("a request never ended")

    def assert_nothing_leaked(self):
        self.faulty = False
        for _ in range(250):  # past every lease and late pull
            self.turn()
        for node in self.nodes:
            assert (node.pool.in_use, node.intake.waiting, len(node.engine.scheduler.waiting)) == (
                0,
                0,
                0,
            )
            assert not node.member.attempts
            assert node.member.queued_tokens == node.member.promised_blocks == 0
        assert len(self.placer.directory) == len(
            {name for it in self.nodes for name in it.pool._blocks}
        )
        assert not self.placer.attempts
        self.quota.take("", 1000)

    @property
    def computed(self):
        return [node.engine.computed for node in self.nodes]


LAYOUTS = [["both"], ["both"] * 3, ["prefill", "decode", "decode"], ["prefill", "decode"] * 2]


@pytest.mark.parametrize("seed", range(100))
def test_random_faults_lose_no_request_and_leak_nothing(seed):
    rng = random.Random(seed)
    windows = rng.choice([(None,), (None,), (40,), (None, 100)])
    routing = rng.choice(["cache", "round-robin"])
    world = World(
        rng.choice(LAYOUTS), seed, windows, rng.choice([0, 20, 300]), routing, faulty=True
    )
    stems = [rng.choices(range(7), k=600) for _ in range(2)]
    for _ in range(30):
        tail = rng.choices(range(7), k=rng.randint(1, 50))
        world.ask(rng.choice(stems)[: rng.randrange(600)] + tail, rng.randint(1, 40))
        for _ in range(rng.randrange(4)):
            world.turn()
        if rng.random() < 0.2:
            leaver = rng.choice(world.askers)
            leaver.ending = leaver.ending or "hung up"
            world.dispatcher.cancel([leaver.record], "abort")
    world.finish()
    for asker in world.askers:
        assert asker.ending == "hung up" or len(asker.tokens) == asker.record.sampling.max_tokens
    world.assert_nothing_leaked()


@pytest.mark.parametrize("routing", ["cache", "round-robin"])
@pytest.mark.parametrize("roles", LAYOUTS, ids=" ".join)
def test_a_burst_on_a_cold_prefix_is_computed_once(roles, routing):
    world = World(roles, routing=routing)
    for number in range(12):
        world.ask([1] * 640 + [number] * 5, 1)
    world.finish()
    assert sum(world.computed) == 640 + 12 * 5
    assert Counter(asker.record.cached_tokens for asker in world.askers) == {0: 1, 640: 11}


def test_when_the_request_that_others_wait_for_hangs_up_one_of_them_takes_over():
    world = World(["both"] * 3)
    first, *_ = (world.ask([1] * 640 + [number], 1) for number in range(7))
    world.turn()
    first.ending = "hung up"
    world.dispatcher.cancel([first.record], "abort")
    world.finish()
    assert sum(world.computed) < 640 + 2 * BLOCK_TOKENS


def test_nobody_waits_long_for_a_prefix_that_is_not_coming():
    world = World(["both"] * 2)
    world.ask([1] * 640, 1)
    world.nodes[0].work = lambda: None
    follower = world.ask([1] * 128 + [2], 1)
    for _ in range(30):
        world.turn()
    assert follower.ending == "length"


def test_every_choice_waits_for_a_busy_prefiller():
    world = World(["prefill", "decode"])
    work, world.nodes[0].work = world.nodes[0].work, lambda: None
    for _ in range(2):
        world.ask([1] * 641, 1)
    for _ in range(200):
        world.turn()
    world.nodes[0].work = work
    world.finish()
    assert world.computed == [640, 2]


def test_prefill_keeps_pace_with_a_full_decoder():
    world = World(["prefill", "decode"], spare=50)
    for number in range(12):
        world.ask([number] * 641, 20)
    world.finish()
    assert world.computed == [12 * 640, 12 * 20]


def test_a_prompt_that_waits_for_room_is_not_passed_for_ever():
    world = World(["prefill", "decode"], spare=0)
    world.ask([0] * 65, 10)
    large = world.ask([1] * 690, 1)
    for number in range(300):
        if number % 4 == 0:
            world.ask([100 + number] * 65, 10)
        world.turn()
    assert large.ending == "length"


def test_a_pull_of_most_of_the_pool_goes_in_parts():
    world = World(["both"] * 2, spare=0, routing="round-robin")
    for _ in range(2):
        world.ask([1] * 673, 1)
        world.finish()
    assert world.computed == [673, 1]


def test_its_own_earlier_attempt_does_not_count_as_cached():
    world = World(["prefill", "decode"])
    asker = world.ask([1] * 690)
    while not world.placer.directory.holders((0, asker.record.prompt.keys[0]))[1:]:
        world.turn()
    world.kill(world.nodes[0])
    world.finish()
    assert asker.record.cached_tokens == 0


def test_the_router_follows_the_cache_until_the_queue_outweighs_it():
    world = World(["both"] * 2)
    world.ask([2] * 600)
    home = world.ask([1] * 600).record.replica
    world.finish()
    for number in range(3):
        assert world.ask([1] * 600 + [number]).record.replica == home
        world.finish()
    spread = Counter(world.ask([1] * 600 + [number]).record.replica for number in range(10))
    assert sorted(spread.values()) == [5, 5]


@pytest.mark.parametrize("roles", LAYOUTS, ids=" ".join)
def test_a_request_that_kills_replicas_fails_alone(roles):
    world = World(roles)
    mates = [world.ask([number] * 100, 30) for number in range(3)]
    poison = world.ask([POISON] * 100)
    mates += [world.ask([number] * 100, 30) for number in range(3, 6)]
    world.finish()
    assert poison.ending.code == "replica_killed"
    assert [mate.ending for mate in mates] == ["length"] * 6
    world.assert_nothing_leaked()


def test_a_request_does_not_wait_for_ever_for_a_restart():
    world = World([])
    asker = world.ask([1])
    world.finish()
    assert asker.ending.status == 503
