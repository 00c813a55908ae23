"""A rank. It inherits three files: its socket, its weights' memory, and its stage's exchange."""

import os
import socket
import sys
import traceback

from paceline import heap
from paceline.host import die_with_parent, use_thread_lock_for_bars
from paceline.replica.link import GatewayLink

# Both come before the slow imports, so that the process is never left behind.
die_with_parent()
link = GatewayLink(socket.socket(fileno=int(sys.argv[1])))
heap.begin_start()
use_thread_lock_for_bars()
try:
    from paceline.replica.startup import run

    run(link, *(os.fdopen(int(number), "r+b", 0) for number in sys.argv[2:]))
except ConnectionError as error:
    link.fail(f"a link between its ranks broke: {error}")
except Exception:  # noqa: BLE001
    traceback.print_exc()
os._exit(1)  # a normal exit would wait for other threads, with the heartbeat still going
