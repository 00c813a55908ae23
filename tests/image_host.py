"""A web server on loopback, with one picture and some bad habits."""

import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tiny_vision import noise, saved


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        path, _, target = self.path.partition("?")
        self.send_response({"/redirect": 302, "/loop": 302, "/missing": 404}.get(path, 200))
        self.send_header("Location", target or path)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(self.server.file)
            while path in ("/drip", "/flood"):
                self.wfile.write(bytes(1 if path == "/drip" else 1 << 20))
                time.sleep(0.1 * (path == "/drip"))

    def log_message(self, *_):
        pass


class ImageHost(ThreadingHTTPServer):
    def __init__(self, address="127.0.0.1"):
        super().__init__((address, 0), _Handler)
        self.file, self.asked, self.port = saved(noise(40, 30, 99)), [], self.server_port
        self.url = f"http://{address}:{self.port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
