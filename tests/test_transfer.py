"""Pulls between pools, over real sockets."""

import itertools
import socket
import time
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest
from engines import copy_blocks

from paceline.kv import wire
from paceline.kv.groups import LayerGroups
from paceline.kv.holder import Holder
from paceline.kv.pool import BlockPool
from paceline.kv.store import BlockStore
from paceline.memory import anonymous_file
from paceline.protocol import FRAME_HEADER, Move, Part, Peer
from paceline.replica.copier import Copier
from paceline.replica.intake import Pull
from paceline.replica.puller import ThreadedPuller
from paceline.replica.team import Team
from paceline.settings import Network
from paceline.sockets import connect

WHOLE = Part(((0, 1),), (0, 1), 1 << 20)
NAMES = [(0, bytes([number]) * 32) for number in range(3)]


@pytest.fixture(params=["unix", "tcp"])
def network(request):
    return Network(b"secret", unix=request.param == "unix", tcp=request.param == "tcp")


def store_of(part, blocks=3):
    return BlockStore(anonymous_file("test"), blocks, part)


@pytest.fixture
def held(network):
    """A holder of the first two names."""
    store, pool = store_of(WHOLE, 2), BlockPool(2)
    for number, name in enumerate(NAMES[:2]):
        store.view(block := pool.allocate()).fill(number + 1)
        pool.release([pool.publish(block, name)])
    holder = Holder(store, network)
    holder.locate = pool.locate
    peer = Peer("holder", (holder.holding,))
    yield SimpleNamespace(pool=pool, store=store, holder=holder, peer=peer)
    holder.close()


class Taker:
    def __init__(self, network):
        self.store, self.done = store_of(WHOLE), SimpleQueue()
        self.tokens_per_second = 1e4
        facts = SimpleNamespace(windows=[None], kv_cache_bytes=3 << 20, blocks=3)
        team = Team([], Copier(self.store, network), None)
        self.puller = ThreadedPuller(
            facts, lambda: self.tokens_per_second, team, network, None, self.done.put
        )

    def pull(self, peer):
        self.puller.start(Pull(peer, NAMES, [0, 1, 2], time.monotonic() + 60))
        arrived = self.done.get().arrived
        for block in itertools.compress(range(3), arrived):
            assert (self.store.piece(block, 0, WHOLE) == block + 1).all()
        return arrived


def test_only_a_peer_with_the_secret_is_served(held, network):
    assert Taker(Network(b"guess")).pull(held.peer) == []
    assert Taker(network).pull(held.peer) == [True, True, False]


def test_a_block_that_is_evicted_while_it_is_read_is_a_miss(held, network):
    def locate_then_evict(name):
        place = held.pool.locate(name)
        if place and name == NAMES[0]:
            held.store.view(held.pool.allocate()).fill(77)
        return place

    held.holder.locate = locate_then_evict
    assert Taker(network).pull(held.peer) == [False, True, False]


def test_tcp_checks_each_block(held, network, monkeypatch):
    sums = itertools.count()
    monkeypatch.setattr(wire, "checksum", lambda move, data: wire.CHECKSUM.pack(next(sums)))
    assert Taker(network).pull(held.peer)[0] == network.unix


@pytest.mark.parametrize("junk", [FRAME_HEADER.pack(2**32 - 1), FRAME_HEADER.pack(1) + b"\xc1"])
def test_a_bad_request_ends_the_link(held, network, junk):
    with connect(held.holder.holding.address, network) as link:
        link.sendall(junk)
        assert len(link.recv(999, socket.MSG_WAITALL)) <= wire.OFFER.size
        assert link.recv(1) == b""


def test_a_source_that_is_slower_than_computing_is_left_alone(held, network):
    def slowly(name):
        time.sleep(0.05)
        return held.pool.locate(name)

    taker, held.holder.locate = Taker(network), slowly
    assert taker.puller.allowance(held.peer, 10)
    assert taker.pull(held.peer) == [True, True, False]
    assert taker.puller.allowance(held.peer, 10) is None
    taker.tokens_per_second = 1
    assert taker.puller.allowance(held.peer, 10)


@pytest.mark.parametrize("windows", [[None] * 7, [8, 8, None, 8, 8, None, 8], [None] + [8] * 6])
def test_any_layout_reads_any_other(network, windows):
    groups = LayerGroups(windows)
    every_group = range(len(groups.windows))

    def layout(layer_ends, head_ends):
        """Each rank's store, and where each global layer and head belongs in it."""
        for layers, heads in itertools.product(
            *(itertools.starmap(range, itertools.pairwise(it)) for it in (layer_ends, head_ends))
        ):
            store = store_of(groups.part(layers, heads, 1), len(every_group))
            places = zip(layers, groups.places_of(layers), strict=True)
            yield (
                store,
                [
                    (10 * layer + head + 1, store.view(group)[32 * (slot * len(heads) + i) :][:32])
                    for layer, (group, slot) in places
                    for i, head in enumerate(heads)
                ],
            )

    layouts = [
        ([0, 7], [0, 3]),
        ([0, 1, 5, 7], [0, 3]),
        ([0, 7], [0, 1, 3]),
        ([0, 4, 7], [0, 2, 3]),
    ]
    for theirs, ours in itertools.product(layouts, repeat=2):
        sources = []
        for store, pieces in layout(*theirs):
            for mark, piece in pieces:
                piece.fill(mark)
            sources.append(store)
        for store, pieces in layout(*ours):
            copy_blocks(sources, store, [Move(it, it, it) for it in every_group], network)
            assert all(np.all(piece == mark) for mark, piece in pieces)
