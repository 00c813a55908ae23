"""Times servers side by side: in turns, on the same prompts, with the others frozen.

    python benchmarks/compare.py 'paceline=paceline serve {model} --port {port}' \\
        'vllm=vllm serve {model} --host 127.0.0.1 --port {port}'

Prints each server's median, and how many times faster the first is than the best of the rest.
"""

import argparse
import asyncio
import signal
import statistics
import sys
from collections import defaultdict

from client import GREEDY, SAMPLED, Client
from servers import SETTLE_SECONDS, Server
from workloads import UNITS, WORKLOADS

_ANY_SERVER = [name for name in WORKLOADS if name != "adapters"]


async def measure(servers, arguments):
    figures = defaultdict(lambda: defaultdict(list))
    sampling = GREEDY if arguments.greedy else SAMPLED

    def record(workload, name, figure):
        figures[workload][name].append(figure)
        print(f"{workload}, {name}: {figure:.2f} {UNITS[workload]}", file=sys.stderr, flush=True)

    for name, server in servers.items():
        record("start", name, await server.start())
        async with Client(server.port, arguments.model, "warm-up", sampling) as client:
            await asyncio.gather(*(client.complete(client.text(32), 4) for _ in range(4)))
        server.signal(signal.SIGSTOP)
    for turn in range(arguments.rounds):
        for workload in arguments.workloads:
            for name, server in servers.items():
                server.signal(signal.SIGCONT)
                await asyncio.sleep(SETTLE_SECONDS)
                seed = f"{arguments.seed} {turn} {workload}"
                async with Client(server.port, arguments.model, seed, sampling) as client:
                    record(workload, name, await WORKLOADS[workload](client))
                server.signal(signal.SIGSTOP)
    return figures


def print_table(names, figures):
    print(f"| Workload | {' | '.join(names)} | Lead |\n|{'---|' * (len(names) + 2)}")
    for workload, by_name in figures.items():
        ours, *others = medians = [statistics.median(by_name[name]) for name in names]
        leads = [other / ours if UNITS[workload] == "s" else ours / other for other in others]
        cells = " | ".join(f"{median:.3g}" for median in medians)
        print(f"| {workload}, {UNITS[workload]} | {cells} | {min(leads, default=1):.2f}x |")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("servers", nargs="+", metavar="NAME=COMMAND")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=_ANY_SERVER)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--greedy", action="store_true")
    arguments = parser.parse_args()
    commands = dict(server.split("=", 1) for server in arguments.servers)
    servers = {name: Server(command, arguments.model) for name, command in commands.items()}
    try:
        print_table(list(servers), asyncio.run(measure(servers, arguments)))
    finally:
        for server in servers.values():
            server.signal(signal.SIGKILL)


if __name__ == "__main__":
    main()
