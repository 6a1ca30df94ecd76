"""`mirgemm-profile serve`. The server has a process of its own, so that the clients do not slow it."""

import asyncio
import multiprocessing
import sys
from argparse import Namespace
from collections.abc import Sequence
from multiprocessing.connection import Connection

import numpy as np

from mirgemm.extras import require
from mirgemm.profiling.cli import exit_status
from mirgemm.profiling.errors import ProfilingError
from mirgemm.profiling.tables import Table

_HEADER = (
    "workload", "streams", "tokens/s", "offline", "ratio", "first token p50", "p99", "between chunks p50", "p99",
    "tokens a chunk",
)  # fmt: skip
_PROBE = {"seed": 1, "n": 2, "max_tokens": 32, "logprobs": True}


def run(args: Namespace) -> None:
    for module in "aiohttp", "fastapi", "uvicorn":
        require(module, extra="load")
    processes = multiprocessing.get_context("spawn")
    ours, theirs = processes.Pipe()
    arguments = Namespace(**{name: value for name, value in vars(args).items() if name != "run"})
    server = processes.Process(target=_host, args=(arguments, theirs), daemon=True)
    server.start()
    theirs.close()
    try:
        _measure(ours, args.deterministic)
    except EOFError:
        raise ProfilingError("The server did not start.") from None
    finally:
        server.terminate()
        server.join()


def _host(args: Namespace, pipe: Connection) -> None:
    from mirgemm.profiling.serving.host import host

    sys.exit(exit_status(lambda: host(args, pipe)))


def _measure(pipe: Connection, deterministic: bool) -> None:
    from mirgemm.profiling.serving.client import generate_load

    url, (warm_up, *workloads) = pipe.recv()
    asyncio.run(generate_load(url, warm_up.bodies, warm_up.streams))
    rows, answers = [], []
    for each in workloads:
        probe = each.bodies[0] | _PROBE if deterministic and each.streams > 1 else None
        load = asyncio.run(generate_load(url, each.bodies, each.streams, probe))
        rate, chunks = load.tokens / load.seconds, len(load.first_token) + len(load.between_chunks)
        rates = f"{rate:,.0f}", f"{each.offline_rate:,.0f}", f"{rate / each.offline_rate:.3f}"
        latencies = *_percentiles(load.first_token), *_percentiles(load.between_chunks)
        rows.append((each.name, str(each.streams), *rates, *latencies, f"{load.tokens / chunks:.2f}"))
        answers += load.answers
        print(f"{each.name}, served: {rates[0]} tokens/s", file=sys.stderr)
    print(Table("Through the server; latencies in ms", _HEADER, rows))
    if answers:
        different = sum(answer != answers[0] for answer in answers)
        print(
            f"A seeded request under load: {different} of {len(answers) - 1} answers differ from the one it got alone."
        )
        if different:
            raise ProfilingError("The server is not deterministic.")


def _percentiles(seconds: Sequence[float]) -> list[str]:
    return [f"{1e3 * value:.1f}" for value in np.percentile(seconds, [50, 99])] if seconds else ["-", "-"]
