"""Real `paceline serve` processes on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def wait_until(condition, seconds=120):
    started = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, "the condition never held"
        time.sleep(min(0.3, 0.02 + waited / 15))  # asking takes the cores from what is awaited
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def command(model, *flags):
    serve = [sys.executable, "-m", "paceline", "serve", "--device", "cpu"]
    return [*serve, *map(str, [model, *flags] if model else flags)]


class Server:
    def __init__(self, model, *flags, key=None, env=None, wait=True, prefix=()):
        """With no model, it starts empty."""
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        flags = (*(["--served-model-name", "m"] if model else []), *flags)
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*prefix, *command(model, "--port", self.port, *flags)],
            stderr=self._log,
            env=os.environ | (env or {}),
        )
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "-", max_retries=0)
        if wait:
            try:
                wait_until(lambda: self.answers("/health"), 300)
            except BaseException:
                self.__exit__()
                raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.process.send_signal(signal.SIGINT)
        self.process.wait(30)

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read()

    def answers(self, path):
        assert self.process.poll() is None, self.log
        with contextlib.suppress(httpx.TransportError):
            return self.http.get(path).status_code == 200

    def replicas(self):
        return self.http.get("/v1/cluster").json()["replicas"]

    def states(self):
        return {it["id"]: it["state"] for it in self.http.get("/v1/cluster").json()["models"]}

    def launch(self, model, name, **fields):
        body = {"model": str(model), "served_model_name": name} | fields
        return self.http.post("/v1/models", json=body)

    def cli(self, *arguments, **options):
        line = [sys.executable, "-m", "paceline", *map(str, arguments), "--url", self.url]
        return subprocess.run(line, capture_output=True, text=True, timeout=120, **options)

    def wait_until_idle(self):
        wait_until(lambda: not any(it["blocks_in_use"] or it["waiting"] for it in self.replicas()))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [
            it for family in families for it in family.samples if it.name == f"paceline:{name}"
        ]
        assert samples, name
        return sum(it.value for it in samples if labels.items() <= it.labels.items())

    def complete(self, prompt, headers=None, **fields):
        response = self.http.post(
            "/v1/completions", json={"prompt": prompt, **fields}, headers=headers
        )
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, path="/v1/completions", headers=None, **fields):
        return self.http.stream("POST", path, json={"stream": True, **fields}, headers=headers)

    def chunks(self, path="/v1/completions", **fields):
        with self.stream(path, **fields) as response:
            assert response.status_code == 200
            return list(events(response))


def events(response):
    """A stream's chunks, which must end with [DONE]."""
    lines = (line[6:] for line in response.iter_lines() if line.startswith("data: "))
    for line in lines:
        if line == "[DONE]":
            assert not list(lines)
            return
        yield json.loads(line)
    raise AssertionError("the stream was cut off")


def cached(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]
