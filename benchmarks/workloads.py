"""The workloads. Each returns its figure, and `UNITS` says what that is."""

import asyncio
import time

_TERM = {
    "name": {"type": "string"},
    "kind": {"enum": ["keyword", "function", "type", "other"]},
    "meaning": {"type": "string"},
    "mentions": {"type": "integer"},
    "is_builtin": {"type": "boolean"},
}
_TERMS = {
    "type": "array",
    "minItems": 20,
    "items": {
        "type": "object",
        "properties": _TERM,
        "required": list(_TERM),
        "additionalProperties": False,
    },
}


async def _tokens_per_second(*conversations):
    started = time.perf_counter()
    return sum(await asyncio.gather(*conversations)) / (time.perf_counter() - started)


async def _converse(client, turns, tokens, history=None):
    """Ask each turn after the last. With a history, each prompt holds all that went before."""
    for turn in turns:
        prompt = turn if history is None else f"{history}\nUser: {turn}\nAssistant:"
        answer = await client.complete(prompt, tokens)
        history = history and prompt + answer.text
    return len(turns) * tokens


async def solo(client):
    return await _tokens_per_second(_converse(client, [client.text(128) for _ in range(3)], 128))


async def batch(client):
    return await _tokens_per_second(
        *(_converse(client, [client.text(256)], 128) for _ in range(32))
    )


async def schema(client):
    """`batch`, with each answer held to a JSON schema that is too long to be finished."""
    form = {"type": "json_schema", "json_schema": {"name": "terms", "schema": _TERMS}}

    async def ask(prompt):
        await client.complete(prompt, 128, response_format=form)
        return 128

    return await _tokens_per_second(*(ask(client.text(256)) for _ in range(32)))


async def adapters(client):
    """`batch`, over the adapters a0 to a3."""

    async def ask(index):
        await client.complete(client.text(256), 128, model=f"a{index % 4}")
        return 128

    return await _tokens_per_second(*map(ask, range(32)))


async def typos(client):
    """One user has a text of 400 words written again, without its typos."""
    words = client.text(900).split()[:400]
    for index in range(12, len(words), 25):
        words[index] = words[index][1::-1] + words[index][2:]
    prompt = client.chat(
        f"Fix the typos in this text, and give all of it back:\n\n{' '.join(words)}"
    )

    async def ask():
        await client.complete(prompt, 400, temperature=0)
        return 400

    return await _tokens_per_second(ask())


async def long(client):
    return (await client.complete(client.text(4096), 16)).first_token


async def agents(client):
    contexts = [client.text(2048) for _ in range(2)]
    return await _tokens_per_second(
        *(
            _converse(client, [client.text(48) for _ in range(3)], 48, context)
            for context in contexts
            for _ in range(8)
        )
    )


WORKLOADS = {
    workload.__name__: workload for workload in (solo, batch, schema, adapters, typos, long, agents)
}
UNITS = dict.fromkeys(WORKLOADS, "tok/s") | {"start": "s", "long": "s"}
