"""Damaged input for the parsers of our own formats: frames, disk blocks and tool calls."""

import contextlib
import json
import socket
import tempfile
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_parser import CALLS, SCHEMAS, calls_in, every_format, markup_of, parse

from paceline.channel import Channel
from paceline.kv import wire
from paceline.kv.disk import Disk
from paceline.protocol import FRAME_HEADER, FromReplica, ToReplica


@st.composite
def damaged(draw, whole):
    """With some stretches replaced by others of its own, or by junk."""
    junk = st.binary(max_size=5) if isinstance(whole, bytes) else st.text(max_size=5)
    for _ in range(draw(st.integers(1, 4))):
        start, source = (draw(st.integers(0, len(whole))) for _ in range(2))
        patch = draw(junk | st.just(whole[source : source + draw(st.integers(0, 20))]))
        whole = whole[:start] + patch + whole[start + draw(st.integers(0, 5)) :]
    return whole


_atoms = (
    st.none() | st.integers(-1, 2**40) | st.floats() | st.text(max_size=3) | st.binary(max_size=3)
)
_values = st.recursive(_atoms, lambda it: st.lists(it, max_size=5), max_leaves=12)


@pytest.mark.parametrize(
    "incoming", [wire.Request, wire.Answer, ToReplica, FromReplica], ids=range(4)
)
@settings(max_examples=300)
@given(data=st.data())
def test_a_frame_is_a_message_or_ends_its_link(incoming, data):
    kinds = incoming.__value__.__args__
    tag = data.draw(st.sampled_from(kinds)).__name__
    body = msgspec.msgpack.encode([tag, *data.draw(st.lists(_values, max_size=4))])
    body = data.draw(st.sampled_from([body, body + b"\x91" * 9000]) | damaged(body))
    whole = FRAME_HEADER.pack(len(body)) + body
    ours, theirs = socket.socketpair()
    with ours, theirs, contextlib.suppress(ConnectionError):
        theirs.sendall(data.draw(st.just(whole) | damaged(whole)))
        theirs.shutdown(socket.SHUT_WR)
        assert isinstance(Channel(ours, incoming, wire.MAX_BYTES).receive(), kinds)


@pytest.mark.parametrize(
    "body", [b"\x93\xa6Notice\xa1\xff\xc4\x00", b"\x94\xa6Notice\xa0\xc4\x00" + b"\x91" * 99_999]
)
def test_bad_text_or_depth_in_a_frame_ends_its_link(body):
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(ConnectionError):
        theirs.sendall(FRAME_HEADER.pack(len(body)) + body)
        Channel(ours, ToReplica).receive()


@settings(max_examples=300)
@given(data=st.data(), count=st.binary(max_size=40))
def test_a_disk_block_is_whole_or_a_miss(data, count):
    name, block, found = (0, bytes(32)), np.arange(64, dtype=np.uint8), np.zeros(64, np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        (disk := Disk(Path(folder), 1 << 20)).write(name, block)
        (path,) = Path(folder).glob("*/*-0")
        path.write_bytes(stored := data.draw(damaged(whole := path.read_bytes())))
        path.with_name("usage").write_bytes(count)
        assert disk.read(name, found) == (stored == whole)
        disk.write(name, block)
        assert disk.read(name, found)
        assert (found == block).all()


@every_format
@settings(max_examples=200)
@given(data=st.data())
def test_a_damaged_call_is_a_known_tool_with_json_or_is_content(form, data):
    text = data.draw(damaged(form.write(CALLS)))
    found = parse(markup_of(form, None), text)
    assert all(name in SCHEMAS and json.dumps(it)[0] == "{" for name, it in calls_in(found))
    assert calls_in(found) or found == [("content", text)]
