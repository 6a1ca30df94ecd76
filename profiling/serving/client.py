"""Streams chats from a server, a fixed number at a time, and notes when each chunk arrives."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from time import perf_counter
from typing import Any

import aiohttp

from mirgemm.profiling.errors import ProfilingError

Body = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    name: str
    streams: int
    bodies: Sequence[Body]
    offline_rate: float  # tokens a second


@dataclass
class Load:
    seconds: float = 0.0
    tokens: int = 0
    first_token: list[float] = field(default_factory=list)  # seconds, for each request
    between_chunks: list[float] = field(default_factory=list)
    answers: list[str] = field(default_factory=list)  # to the probe


async def generate_load(url: str, bodies: Sequence[Body], streams: int, probe: Body | None = None) -> Load:
    """Each stream sends its next request when its last has ended. `probe` is asked alone, and then again and again."""
    load, waiting = Load(), iter(bodies)
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=None)
    try:
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:

            async def ask_probe() -> None:
                async with session.post(url, json=probe, raise_for_status=True) as response:
                    load.answers.append(json.dumps((await response.json())["choices"]))

            if probe:
                await ask_probe()
            began = perf_counter()
            work = asyncio.gather(*(_stream_each(session, url, waiting, load) for _ in range(streams)))
            while probe and not work.done():
                await ask_probe()
            await work
            load.seconds = perf_counter() - began
    except aiohttp.ClientError as error:
        raise ProfilingError(f"A request to the server failed: {error!r}") from None
    return load


async def _stream_each(session: aiohttp.ClientSession, url: str, bodies: Iterator[Body], load: Load) -> None:
    for body in bodies:
        times = [perf_counter()]
        streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
        async with session.post(url, json=streamed) as response:
            if response.status != 200:
                raise ProfilingError(f"The server answered {response.status}: {await response.text()}")
            async for line in response.content:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line[6:])
                    if "error" in chunk:
                        raise ProfilingError(f"A stream failed: {chunk['error']['message']}")
                    if chunk["usage"]:
                        load.tokens += chunk["usage"]["completion_tokens"]
                    elif "role" not in chunk["choices"][0]["delta"]:
                        times.append(perf_counter())
        load.first_token.append(times[1] - times[0])
        load.between_chunks += [later - earlier for earlier, later in pairwise(times[1:])]
