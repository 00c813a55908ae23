"""A real Ray cluster, whose hosts are network namespaces on a switch that leads nowhere else.

Ray probes outside addresses when it starts, so it must never run anywhere but in these.
"""

import contextlib
import ctypes
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from servers import is_gone, wait_until

RAY = str(Path(sys.executable).with_name("ray"))
_CLONE_NEWNET = 0x40000000


def lack_of_rights():
    if missing := [tool for tool in ("ip", "unshare", "nsenter") if not shutil.which(tool)]:
        return f"making network namespaces needs {missing}"
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "no right to make a network namespace"


def _network_of(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/ns/net").readlink()


class Namespace:
    def __init__(self):
        self._keeper = subprocess.Popen(
            ["unshare", "--net", "--mount", "cat"], stdin=subprocess.PIPE
        )
        self.pid = self._keeper.pid
        wait_until(lambda: psutil.Process(self.pid).name() == "cat")
        self._network = _network_of(self.pid)
        assert self._network not in (None, _network_of("self"))
        self.prefix = ["nsenter", f"--target={self.pid}", "--net", "--mount"]

    def run(self, *command, env=None):
        with tempfile.TemporaryFile("a+") as log:  # a daemon would hold a pipe open
            arguments = [*self.prefix, *map(str, command)]
            status = subprocess.call(
                arguments, stdout=log, stderr=log, env=os.environ | (env or {})
            )
            log.seek(0)
            assert status == 0, log.read()
            return log.read()

    def processes(self):
        return [
            pid for pid in psutil.pids() if pid != self.pid and _network_of(pid) == self._network
        ]

    def kill_all(self):
        while pids := [pid for pid in self.processes() if not is_gone(pid)]:
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def close(self):
        self.kill_all()
        self._keeper.communicate()

    @contextlib.contextmanager
    def entered(self):
        """This thread's new sockets, and its new threads', are the namespace's."""
        setns = ctypes.CDLL(None).setns
        with Path("/proc/thread-self/ns/net").open() as ours:
            with Path(f"/proc/{self.pid}/ns/net").open() as theirs:
                assert setns(theirs.fileno(), _CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert setns(ours.fileno(), _CLONE_NEWNET) == 0


class Host(Namespace):
    def __init__(self, switch, number, private_folder):
        super().__init__()
        self.address, self._switch, self._port = f"10.77.0.{number}", switch, f"port{number}"
        switch.run(
            "ip", "link", "add", self._port, "type", "veth", "peer", "eth0", "netns", self.pid
        )
        switch.run("ip", "link", "set", self._port, "master", "switch", "up")
        self.run("ip", "address", "add", f"{self.address}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            self.run("ip", "link", "set", device, "up")
        self.run("mount", "-t", "tmpfs", "none", private_folder)
        assert "default" not in self.run("ip", "route")

    @contextlib.contextmanager
    def cut_off(self):
        self._switch.run("ip", "link", "set", self._port, "nomaster")
        try:
            yield
        finally:
            self._switch.run("ip", "link", "set", self._port, "master", "switch")


class RayCluster(contextlib.ExitStack):
    def start(self, workers, cpus):
        folder = self.enter_context(tempfile.TemporaryDirectory())
        self.env = {"RAY_TMPDIR": folder, "RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1"}
        self.env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.env |= {"TRITON_INTERPRET": "1"}
        switch = self._own(Namespace())
        switch.run("ip", "link", "add", "switch", "up", "type", "bridge")
        self.head, *self.workers = (
            self._own(Host(switch, number, folder)) for number in range(1, workers + 2)
        )
        self._cpus = cpus
        self._start_ray(self.head, "--head", "--include-dashboard=false", "--num-cpus=0")
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.boot, self.workers))

    def boot(self, host):
        self._start_ray(
            host, f"--address={self.head.address}:6379", f"--num-cpus={self._cpus}", "--num-gpus=1"
        )

    def host(self, address):
        return next(host for host in self.workers if host.address == address)

    def _start_ray(self, host, *flags):
        own = f"--node-ip-address={host.address}", f"--object-store-memory={80 << 20}"
        host.run(RAY, "start", *own, *flags, env=self.env)

    def _own(self, namespace):
        self.callback(namespace.close)
        return namespace
