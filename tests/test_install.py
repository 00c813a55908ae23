"""The built package, away from the checkout, with nowhere to write."""

import re
import subprocess
import sys
from pathlib import Path

import psutil
from servers import Server

ROOT = Path(__file__).parents[1]


def test_a_wheel_serves_from_a_read_only_folder_and_home(random_model, tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*install, "--target", tmp_path, ROOT], check=True)
    mount = 'mount --bind "$0" "$0" && mount -o remount,ro,bind "$0" && cd "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME", "PYTHONPATH"], str(tmp_path))
    with Server(random_model, prefix=prefix, env=homes) as server:
        assert psutil.Process(server.process.pid).cwd() == str(tmp_path)
        assert server.complete("Hello", max_tokens=3, ignore_eos=True)["usage"]["total_tokens"] == 9
        files = re.findall(r"dashboard/[\w.]+", server.http.get("/").text)
        assert files
        assert all(server.answers(f"/{it}") for it in files)
