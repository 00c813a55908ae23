"""All kinds of requests and of clients, while replicas die, freeze and scale.

`make soak` runs it for 20 minutes.
"""

import collections
import contextlib
import itertools
import json
import os
import random
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import kinds
import psutil
from clusters import Cluster
from kinds import CHAT, KINDS, answer, gist, streamed_gist
from servers import wait_until

SECONDS = float(os.environ.get("SOAK_SECONDS", 30))
MOST_GROWTH_MIB = 24
LAYOUTS = [{"prefill": 1, "decode": 2}, {"replicas": 2}, {"prefill": 1, "decode": 1}]


class Soak:
    def __init__(self, cluster):
        self.cluster, self.counts, self.rng = cluster, collections.Counter(), random.Random(0)
        bodies = [it.body(f"{name} {number}") for name, it in KINDS.items() for number in range(4)]
        self.cases = [
            (it, gist(answer(cluster, it | {"cache_salt": f"cold {number}"})["choices"]))
            for number, it in enumerate(bodies)
        ]
        long = KINDS["logprobs"].body("long", n=8, top_logprobs=20, max_tokens=400)
        self.long = long, gist(answer(cluster, long)["choices"])
        self.layouts = itertools.cycle(LAYOUTS)
        self.faults = itertools.cycle([self.scale, self.kill, self.freeze, self.kill, self.kill])

    def run(self, seconds):
        """Afterwards the first replica is alone again. It is spared, so that its leaks add up."""
        clients = [self.whole, self.stream, self.stream, self.hang_up, self.read_slowly]
        done = threading.Event()
        self.scale()
        with ThreadPoolExecutor(len(clients)) as pool:
            asking = [pool.submit(self.keep_asking, it, self.rng.random(), done) for it in clients]
            try:
                deadline = time.monotonic() + seconds
                while time.monotonic() < deadline or not self.counts["freeze"]:
                    if any(it.done() for it in asking):
                        break
                    time.sleep(self.rng.uniform(0.5, 2))
                    (fault := next(self.faults))()
                    self.counts[fault.__name__] += 1
                self.scale({"replicas": 1})
            finally:
                done.set()
        for client in asking:
            client.result()
        self.cluster.wait_until_idle()

    def keep_asking(self, client, seed, done):
        rng = random.Random(seed)
        with httpx.Client(base_url=self.cluster.url, timeout=120) as http:
            while not done.is_set():
                body, cold = self.long if client == self.read_slowly else rng.choice(self.cases)
                salt = rng.choice(["a", "b", str(rng.randrange(30))])  # the rare ones evict blocks
                said = client(http, body | {"cache_salt": salt}, rng)
                assert client == self.hang_up or said == cold, body
                self.counts[client.__name__] += 1

    def whole(self, http, body, rng):
        return gist(http.post(CHAT, json=body).raise_for_status().json()["choices"])

    def stream(self, http, body, rng):
        with http.stream("POST", CHAT, json=body | {"stream": True}) as response:
            return streamed_gist(response)

    def hang_up(self, http, body, rng):
        """While it sends, waits or reads."""
        content = json.dumps(body | {"stream": rng.random() < 0.5}).encode()
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", self.cluster.port)) as connection:
            connection.sendall(head.encode() + content[: rng.choice([50, None, None])])
            time.sleep(rng.random() / 5)

    def read_slowly(self, http, body, rng):
        """Through a small window, with an answer that is too long for the server's buffers."""
        window = socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17  # under a segment, TCP would crawl
        narrow = httpx.HTTPTransport(socket_options=[window])
        with (
            httpx.Client(base_url=self.cluster.url, transport=narrow, timeout=120) as own,
            own.stream("POST", CHAT, json=body | {"stream": True}) as response,
        ):
            time.sleep(2 * rng.random())
            return streamed_gist(response)

    def scale(self, counts=None):
        counts = counts or next(self.layouts)
        self.cluster.http.post("/v1/models/m/scale", json=counts).raise_for_status()

    def kill(self, number=signal.SIGKILL):
        def ready():
            return [it["id"] for it in self.cluster.replicas()[1:] if it["state"] == "ready"]

        self.cluster.kill(self.rng.choice(wait_until(ready)), number)

    def freeze(self):
        self.kill(signal.SIGSTOP)


def holdings(cluster):
    """What the gateway and the first replica hold: things that are counted, and MiB."""
    (replica,) = cluster.replicas()
    gateway = psutil.Process(cluster.process.pid)
    counts = {"blocks": replica["blocks_in_use"], "children": len(gateway.children())}
    sizes = {}
    for name, process in {"gateway": gateway, "replica": psutil.Process(*replica["pids"])}.items():
        maps = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
        counts[f"{name}'s files"] = process.num_fds()
        counts[f"{name}'s shared memory"] = len({it.split()[4] for it in maps if "memfd:" in it})
        memory = process.memory_info()
        sizes[name] = round((memory.rss - memory.shared) / 2**20, 1)
    return counts, sizes


def test_nothing_is_lost_changed_or_leaked(tmp_path):
    disk = "--kv-disk", tmp_path, "--kv-disk-size", "16MiB"
    with Cluster(*kinds.save(tmp_path), *disk) as cluster:
        soak = Soak(cluster)
        soak.run(SECONDS / 3)  # in which caches and pools of threads fill
        time.sleep(2)
        counts, sizes = holdings(cluster)
        soak.run(SECONDS * 2 / 3)
        with contextlib.suppress(AssertionError):  # links take a moment to close
            wait_until(lambda: holdings(cluster)[0] == counts, 10)
        final_counts, final_sizes = holdings(cluster)
        moved = cluster.metric("migrations_total")
        print(f"\n{dict(soak.counts)}, {moved} choices moved")
        print(f"before: {counts} {sizes}\nafter: {final_counts} {final_sizes}")
        assert moved
        assert len(soak.counts) == 7  # every kind of client and of fault
        assert cluster.replica("replica-0")["restarts"] == 0
        assert "Traceback" not in cluster.log
    assert all(final_counts[name] <= count for name, count in counts.items())
    assert all(final_sizes[name] < size + MOST_GROWTH_MIB for name, size in sizes.items())
