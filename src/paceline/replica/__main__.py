"""Started by the gateway, with the number of an inherited socket."""

import socket
import sys

from paceline.replica.link import GatewayLink

# Linked before the slow imports, so that the process ends with its gateway from the start.
link = GatewayLink(socket.socket(fileno=int(sys.argv[1])))

from paceline.replica.worker import run  # noqa: E402

run(link)
