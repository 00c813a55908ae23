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

from servers import SETTLE_SECONDS, Server

from paceline.bench.results import Result
from paceline.bench.workloads import GREEDY, WARM_UP, WORKLOADS, Workload


async def adapters(asker):
    """`batch`, over the adapters a0 to a3."""
    await asyncio.gather(*(asker.at_once(8, 256, 128, model=f"a{it}") for it in range(4)))


async def greedy(asker):
    """`batch`, at a temperature of 0."""
    await asker.at_once(32, 256, 128, **GREEDY, top_p=1)


ALL = WORKLOADS | {"adapters": Workload(32, adapters), "greedy": Workload(32, greedy)}
UNITS = dict.fromkeys(ALL, "tok/s") | {"start": "s", "long": "s"}
FIGURES = {"tok/s": "output_tokens_per_second", "s": "first_token_p50"}


async def measure(servers, arguments):
    figures = defaultdict(lambda: defaultdict(list))

    def record(workload, name, figure):
        figures[workload][name].append(figure)
        print(f"{workload}, {name}: {figure:.2f} {UNITS[workload]}", file=sys.stderr, flush=True)

    for name, server in servers.items():
        record("start", name, await server.start())
        async with server.asker("warm-up") as asker:
            await WARM_UP.run(asker)
        server.signal(signal.SIGSTOP)
    for turn in range(arguments.rounds):
        for workload in arguments.workloads:
            for name, server in servers.items():
                server.signal(signal.SIGCONT)
                await asyncio.sleep(SETTLE_SECONDS)
                seed = f"{arguments.seed} {turn} {workload}"
                async with server.asker(seed) as asker:
                    await ALL[workload].run(asker)
                result = Result(workload, asker.client.timings)
                record(workload, name, result.figures()[FIGURES[UNITS[workload]]])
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
    parser.add_argument("--workloads", nargs="*", choices=ALL, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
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
