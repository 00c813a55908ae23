"""Started by the gateway, with two inherited files: its socket, and the weights' memory."""

import os
import socket
import sys
import traceback

from paceline.replica.link import GatewayLink

# Linked before the slow imports, so that the process ends with its gateway from the start.
link = GatewayLink(socket.socket(fileno=int(sys.argv[1])))
try:
    from paceline.replica.startup import run

    run(link, os.fdopen(int(sys.argv[2]), "r+b", 0))
except Exception:  # noqa: BLE001
    traceback.print_exc()
os._exit(1)  # a normal exit would wait for other threads, with the heartbeat still going
