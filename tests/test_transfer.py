"""The link between two pools, over real sockets."""

import socket
import time
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest

from paceline.kv import holder as holder_module
from paceline.kv import wire
from paceline.kv.holder import Holder
from paceline.kv.peer import PeerSource
from paceline.kv.pool import BlockPool
from paceline.kv.store import BlockStore
from paceline.memory import anonymous_file
from paceline.protocol import Peer
from paceline.replica.intake import Pull
from paceline.replica.puller import ThreadedPuller

STRIDE = 1 << 20
NAMES = [(0, bytes([number]) * 32) for number in range(3)]


@pytest.fixture(params=["auto", "tcp"])
def held(request):
    """A holder of the first two names."""
    store = BlockStore(anonymous_file("test"), 2, STRIDE)
    pool = BlockPool(store.generations)
    for number, name in enumerate(NAMES[:2]):
        store.view(block := pool.allocate()).fill(number + 1)
        pool.release([pool.publish(block, name)])
    held = SimpleNamespace(pool=pool, store=store, locate=pool.locate, transport=request.param)
    held.address = Holder(store, lambda name: held.locate(name), b"secret", request.param).address
    return held


def pull(held, secret=b"secret"):
    source, destinations = PeerSource(held.address, secret), np.zeros((3, STRIDE), np.uint8)
    arrived = list(source.read(NAMES, list(destinations)))
    source.close()
    assert all((destinations[i] == i + 1).all() for i, whole in enumerate(arrived) if whole)
    return arrived


def test_only_a_peer_with_the_secret_is_served(held):
    with pytest.raises(ConnectionError):
        pull(held, b"guess")
    assert pull(held) == [True, True, False]


def test_a_block_that_is_evicted_while_it_is_read_is_a_miss(held):
    def locate_then_evict(name):
        place = held.pool.locate(name)
        if name == NAMES[0]:
            held.store.view(held.pool.allocate()).fill(77)
        return place

    held.locate = locate_then_evict
    assert pull(held) == [False, True, False]


def test_tcp_checks_each_block(held, monkeypatch):
    monkeypatch.setattr(holder_module, "checksum", lambda name, data: 1)
    assert pull(held)[0] == (held.transport != "tcp")


def test_a_request_past_the_limit_ends_the_link(held):
    with socket.socket(socket.AF_INET if held.transport == "tcp" else socket.AF_UNIX) as link:
        link.connect(held.address)
        wire.shake_hands(link, b"secret", is_holder=False)
        link.sendall(wire.COUNT.pack(2**32 - 1))
        assert len(link.makefile("rb").read()) <= wire.POOL.size


def test_a_source_that_is_slower_than_computing_is_left_alone(held):
    def slowly(name):
        time.sleep(0.15)
        return held.pool.locate(name)

    store, pacer = (
        BlockStore(anonymous_file("test"), 2, STRIDE),
        SimpleNamespace(tokens_per_second=1e4),
    )
    engine = SimpleNamespace(store=store, pacer=pacer, facts=SimpleNamespace(windows=[None]))
    done, peer, held.locate = SimpleQueue(), Peer("slow", held.address), slowly
    puller = ThreadedPuller(engine, b"secret", None, done.put)
    assert puller.allowance(peer, 10)
    puller.start(Pull(peer, NAMES[:2], [0, 1], time.monotonic() + 60))
    assert done.get().arrived == [True, True]
    assert puller.allowance(peer, 10) is None
    pacer.tokens_per_second = 1
    assert puller.allowance(peer, 10)
