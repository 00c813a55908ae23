"""The Hub's real client, against a Hub on loopback that is gated, flaky or gone."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

from paceline.errors import StartupError
from paceline.models.hub import locate

NAME, COMMIT, WEIGHTS = "owner/model", "c" * 40, "model.safetensors"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        files = {it.name: it.read_bytes() for it in hub.folder.iterdir()}
        ids = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        name = path.rpartition("/")[2]
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": it, "size": len(files[it]), "oid": ids[it]} for it in ids
            ]
            self.reply(200, json.dumps(tree).encode())
        elif path.startswith("/api/"):
            about = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": it} for it in files]}
            self.reply(200, json.dumps(about).encode())
        elif hub.is_gated:
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            headers = {"X-Repo-Commit": COMMIT, "ETag": ids[name]}
            is_cut = name == WEIGHTS and self.command == "GET" and next(hub.cuts, False)
            self.reply(206 if start else 200, files[name][start:], headers, is_cut)

    do_HEAD = do_GET

    def reply(self, status, body, headers=(), is_cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if is_cut else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(random_model, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.folder = shutil.copytree(random_model, tmp_path / "repository")
        (hub.folder / "train.py").write_text("pass")
        hub.is_gated, hub.cuts, hub.cache = False, iter([]), tmp_path / "cache"
        url = f"http://127.0.0.1:{hub.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


@pytest.fixture(params=["unreachable", "offline mode"])
def go_offline(request, hub, monkeypatch):
    def go():
        hub.shutdown()
        hub.server_close()
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", request.param == "offline mode")

    return go


def assert_fetched(hub):
    assert (locate(NAME, None, 1) / WEIGHTS).read_bytes() == (hub.folder / WEIGHTS).read_bytes()


def test_a_timeout_of_years(hub):
    env = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_CACHE": str(hub.cache)}
    env |= {"HF_HUB_ETAG_TIMEOUT": "1500000000", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    program = f"from paceline.models.hub import locate; locate({NAME!r}, None, 1)"
    subprocess.run([sys.executable, "-c", program], env=os.environ | env, check=True)
    assert list(hub.cache.rglob(WEIGHTS))


def test_a_gated_model_says_what_to_do(hub):
    hub.is_gated = True
    with pytest.raises(StartupError, match=r"is gated.*HF_TOKEN"):
        locate(NAME, None, 1)


def test_a_model_that_was_served_once_needs_no_hub(hub, go_offline):
    assert_fetched(hub)
    go_offline()
    assert_fetched(hub)


def test_nor_does_one_that_another_program_has_cached(hub, go_offline):
    huggingface_hub.snapshot_download(NAME, ignore_patterns="*.py")
    go_offline()
    assert_fetched(hub)


@pytest.mark.parametrize("lacking", ["*", "generation_config.json", WEIGHTS])
def test_without_the_hub_a_part_of_a_model_is_refused(hub, go_offline, lacking):
    huggingface_hub.snapshot_download(NAME, ignore_patterns=lacking)
    go_offline()
    with pytest.raises(StartupError, match="not wholly in the cache"):
        locate(NAME, None, 1)


def test_a_download_outlasts_a_lost_connection(hub):
    hub.cuts = iter([True])
    assert_fetched(hub)
    assert not list(hub.cuts)


def test_a_cancelled_download_leaves_nothing_and_can_be_begun_again(hub):
    def cancel(done, total):
        raise StartupError("cancelled")

    with pytest.raises(StartupError, match="cancelled"):
        locate(NAME, None, 1, on_bytes=cancel)
    assert not [*hub.cache.rglob("*.incomplete"), *hub.cache.rglob(WEIGHTS)]
    assert_fetched(hub)


def test_what_a_killed_download_left_is_removed(hub):
    blobs = locate(NAME, None, 0).parents[1] / "blobs"
    old, under_way = blobs / "a.1.incomplete", blobs / "a.2.incomplete"
    for path in (old, under_way):
        path.touch()
    os.utime(old, (0, 0))
    assert_fetched(hub)
    assert list(blobs.glob("*.incomplete")) == [under_way]


def test_a_gated_model_that_is_cached_needs_no_token(hub):
    huggingface_hub.snapshot_download(NAME, ignore_patterns="*.py")
    hub.is_gated = True
    assert_fetched(hub)
