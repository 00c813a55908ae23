"""Counts what agents that share tool definitions compute in later turns, beyond their new tokens."""

import argparse
import asyncio
import signal
import sys
import time

from client import SAMPLED, Client
from servers import Server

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


async def converse(client):
    """Each turn's seconds, and for later turns the old tokens that were computed again."""
    messages, known, turns = [{"role": "user", "content": client.text(48)}], 0, []
    asked = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, **SAMPLED}
    for _ in range(TURNS):
        body, started = asked | {"messages": messages}, time.perf_counter()
        async with client.http.post(
            "/v1/chat/completions", json=body, raise_for_status=True
        ) as reply:
            answer = await reply.json()
        usage, message = answer["usage"], answer["choices"][0]["message"]
        turns.append(
            (time.perf_counter() - started, known - usage["prompt_tokens_details"]["cached_tokens"])
        )
        known, (call,) = usage["total_tokens"], message["tool_calls"]
        messages += [
            message,
            {"role": "tool", "tool_call_id": call["id"], "content": client.text(48)},
        ]
    return turns


async def measure(model, flags):
    server = Server(f"{sys.executable} -m paceline serve {{model}} --port {{port}} {flags}", model)
    try:
        await server.start()
        async with Client(server.port, model, seed=0) as client:
            agents = await asyncio.gather(*(converse(client) for _ in range(AGENTS)))
    finally:
        server.signal(signal.SIGKILL)
    again = sorted(tokens for turns in agents for _, tokens in turns[1:])
    print(f"{flags or 'one replica'}: tokens computed again in {len(again)} later turns: {again}")
    print(
        "seconds a turn:",
        *(f"{max(it for it, _ in turn):.1f}" for turn in zip(*agents, strict=True)),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    for flags in ("", "--replicas 2"):
        asyncio.run(measure(parser.parse_args().model, flags))


if __name__ == "__main__":
    main()
