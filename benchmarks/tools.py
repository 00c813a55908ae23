"""Counts the old tokens that agents with the same tools compute again in later turns."""

import argparse
import asyncio
import signal
import statistics
import sys
from itertools import pairwise

from servers import Server

from paceline.bench.workloads import SAMPLED

AGENTS, TURNS = 16, 4
_PARAMETERS = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40, "description": "What it is called"},
        "depth": {"type": "integer", "minimum": 0, "maximum": 9},
    },
    "required": ["name"],
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": f"{verb}_{thing}",
            "description": f"{verb.title()} a Python {thing}, and say what was found.",
            "parameters": _PARAMETERS,
        },
    }
    for verb in ("find", "describe", "check", "rename")
    for thing in ("module", "class", "function", "keyword", "exception")
]


async def converse(asker):
    """Each turn's usage."""
    client = asker.client
    messages, turns = [{"role": "user", "content": asker.prompts.text(48)}], []
    body = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, **SAMPLED}
    for _ in range(TURNS):
        asking = client.http.post(
            f"{client.url}/chat/completions", json=body | {"messages": messages}
        )
        async with asking as reply:
            answer = await reply.json()
        turns.append(answer["usage"])
        (call,) = (message := answer["choices"][0]["message"])["tool_calls"]
        result = {"role": "tool", "tool_call_id": call["id"], "content": asker.prompts.text(48)}
        messages += [message, result]
    return turns


async def measure(model, flags):
    server = Server(f"{sys.executable} -m paceline serve {{model}} --port {{port}} {flags}", model)
    try:
        await server.start()
        async with server.asker() as asker:
            agents = await asyncio.gather(*(converse(asker) for _ in range(AGENTS)))
    finally:
        server.signal(signal.SIGKILL)
    for old, field in [("prompt", "prompt_tokens"), ("prompt and answer", "total_tokens")]:
        again = [
            max(0, before[field] - turn["prompt_tokens_details"]["cached_tokens"])
            for turns in agents
            for before, turn in pairwise(turns)
        ]
        figures = f"median {statistics.median(again)}, at most {max(again)}"
        print(f"{flags or 'one replica'}: tokens of the last {old} computed again: {figures}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    for flags in ("", "--replicas 2"):
        asyncio.run(measure(parser.parse_args().model, flags))


if __name__ == "__main__":
    main()
