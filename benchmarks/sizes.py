"""Times each kind of request at a usual size and at ten times that, with the memory it takes."""

import argparse
import asyncio
import signal
import sys
import tempfile
import time

import psutil
from gateway import save_fast_model
from servers import Server

USERS, TOKENS = 16, 32


def batch(**fields):
    return lambda asker: asker.at_once(USERS, 32, TOKENS, **fields)


def chat(messages, **fields):
    body = {"messages": messages, "max_tokens": TOKENS, **fields}
    return lambda asker: asker.client.send(body)


def user(text):
    return {"role": "user", "content": text}


def fields_schema(count):
    fields = {f"field_{it}": {"type": "integer"} for it in range(count)}
    return {"type": "object", "properties": fields, "required": list(fields)}


def tools(count):
    functions = [{"name": f"tool_{it}", "parameters": fields_schema(1)} for it in range(count)]
    listed = [{"type": "function", "function": it} for it in functions]
    return chat([user("Hello")], tools=listed, tool_choice="required")


def schema(count):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": fields_schema(count)}}
    return batch(response_format=form)


def penalties(count):
    fields = {"repetition_penalty": 1.1, "presence_penalty": 0.1, "frequency_penalty": 0.1}
    return lambda asker: asker.at_once(USERS, 32, count, **fields)


CASES = {
    "prompt tokens": (800, lambda n: lambda asker: asker.at_once(1, n, TOKENS)),
    "clients": (25, lambda n: lambda asker: asker.at_once(n, 32, TOKENS)),
    "choices": (12, lambda n: lambda asker: asker.client.send(
        {"prompt": asker.prompts.text(32), "n": n, "max_tokens": TOKENS, "ignore_eos": True}
    )),
    "output tokens": (32, lambda n: lambda asker: asker.at_once(USERS, 32, n)),
    "output tokens, penalized": (32, penalties),
    "alternatives in logprobs": (2, lambda n: batch(logprobs=n)),
    "prompt tokens scored": (400, lambda n: lambda it: it.at_once(1, n, 1, echo=True, logprobs=1)),
    "stop strings": (25, lambda n: batch(stop=[f"{it} never said " * 20 for it in range(n)])),
    "biased tokens": (100, lambda n: batch(logit_bias=dict.fromkeys(range(999, 999 + n), -1))),
    "top_k": (100, lambda n: batch(top_k=n)),
    "tools": (12, tools),
    "fields in a schema": (50, schema),
    "messages": (50, lambda n: chat([user(f"{n} {it}") for it in range(n)])),
}  # fmt: skip


def private_memory(server):
    """Of all its processes, without the weights and the KV cache."""
    gateway = psutil.Process(server.pid)
    usages = [it.memory_info() for it in (gateway, *gateway.children(recursive=True))]
    return sum(it.rss - it.shared for it in usages)


async def measure(model, folder, names):
    command = f"exec {sys.executable} -m paceline serve {folder} --served-model-name {{model}}"
    server = Server(f"{command} --port {{port}} --speculate off", model)
    try:
        await server.start()
        print("| Grows | From | Seconds | At ten times | Ratio | MiB more |\n" + "|---" * 6 + "|")
        for name in names:
            (size, make), seconds = CASES[name], []
            for count in (size, 10 * size):
                async with server.asker((name, count)) as asker:
                    before, started = private_memory(server), time.perf_counter()
                    await make(count)(asker)
                    seconds.append(time.perf_counter() - started)
            (small, large), grown = seconds, (private_memory(server) - before) / 2**20
            cells = f"{small:.2f} | {large:.2f} | {large / small:.1f}x | {grown:.0f}"
            print(f"| {name} | {size} | {cells} |", flush=True)
    finally:
        server.signal(signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--empty", action="store_true", help="with almost no weights")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.empty:
            save_fast_model(arguments.model, folder)
        served = folder if arguments.empty else arguments.model
        asyncio.run(measure(arguments.model, served, arguments.cases))


if __name__ == "__main__":
    main()
