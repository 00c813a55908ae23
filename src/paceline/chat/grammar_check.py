"""Tries grammars in processes of their own, since a hostile one can crash or hang the compiler.

One small process holds the tokenizer, and forks for each. Replicas get only those that pass.
"""

import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from typing import NoReturn

from llguidance import LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from paceline.channel import Channel
from paceline.errors import RequestError, one_line
from paceline.kv.keys import digest
from paceline.matchers import load_lexicon, new_matcher, problem_of
from paceline.protocol import Lexicon, Message

MAX_COMPILE_SECONDS = 2
_MAX_MEMORY = 2 << 30
_STACK_BYTES = 1 << 20  # a fraction of a replica's, so that what passes has room to spare there
_REMEMBERED = 4096


class _Question(Message):
    text: str
    is_source: bool  # Lark or GBNF to be converted, and not a whole grammar to be tried


class _Answer(Message):
    problem: str
    lark: str = ""


class GrammarChecker:
    def __init__(self, lexicon: Lexicon) -> None:
        self._lexicon, self._lock = lexicon, threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._passed: dict[bytes, None] = {}

    def has_passed(self, grammar: str, tenant: str) -> bool:
        return digest(tenant, grammar) in self._passed

    def to_lark(self, source: str) -> str:
        """From Lark or GBNF. This blocks, and any threads may call it."""
        return self._ask(_Question(source, True), "structured_outputs").lark

    def check(self, grammar: str, tenant: str, param: str) -> None:
        """This blocks, and any threads may call it."""
        if self.has_passed(grammar, tenant):
            return
        self._ask(_Question(grammar, False), param)
        with self._lock:
            self._passed[digest(tenant, grammar)] = None
            if len(self._passed) > _REMEMBERED:
                del self._passed[next(iter(self._passed))]

    def close(self) -> None:
        with self._lock:
            if self._process:
                self._socket.close()
                self._process.kill()
                self._process.wait()

    def _ask(self, question: _Question, param: str) -> _Answer:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs, self._lock:
                socket.send_fds(self._forker(), [b"!"], [theirs.fileno()])
            try:
                channel = Channel(ours, _Answer)
                channel.send(question)
                answer = channel.receive()
            except OSError:
                limit = f"{MAX_COMPILE_SECONDS} s"
                answer = _Answer(f"it is nested too deeply, or takes over {limit} to compile")
        if answer.problem:
            message = f"the schema or grammar can't be used: {answer.problem}"
            raise RequestError(message, param=param)
        return answer

    def _forker(self) -> socket.socket:
        if not self._process or self._process.poll() is not None:
            self._socket, theirs = socket.socketpair()
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__],
                    stdin=theirs.fileno(),
                    stderr=subprocess.DEVNULL,  # the compiler's panics, which quote users' schemas
                    process_group=0,
                )
            Channel(self._socket, Lexicon).send(self._lexicon)
        return self._socket


def _fork_for_each(gateway: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    threading.stack_size(_STACK_BYTES)
    tokenizer = load_lexicon(Channel(gateway, Lexicon).receive())
    while files := socket.recv_fds(gateway, 1, 1)[1]:
        with socket.socket(fileno=files[0]) as asker:
            if not os.fork():
                _serve(Channel(asker, _Question), tokenizer)


def _serve(asker: Channel, tokenizer: LLTokenizer | None) -> NoReturn:
    def work() -> None:
        asker.send(_answer(asker.receive(), tokenizer))

    try:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (MAX_COMPILE_SECONDS,) * 2)
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY,) * 2)
        (thread := threading.Thread(target=work)).start()
        thread.join()
    finally:
        os._exit(0)


def _answer(question: _Question, tokenizer: LLTokenizer | None) -> _Answer:
    if not tokenizer:
        return _Answer("llguidance can't read this model's tokenizer")
    if question.is_source:
        try:
            return _Answer("", any_to_lark(question.text))
        except Exception as error:  # noqa: BLE001  # the library raises plain Exceptions
            return _Answer(f"it is neither Lark nor GBNF: {one_line(error)}")
    matcher = new_matcher(tokenizer, question.text)
    matcher.compute_bitmask()
    return _Answer(problem_of(matcher))


if __name__ == "__main__":
    _fork_for_each(socket.socket(fileno=0))
