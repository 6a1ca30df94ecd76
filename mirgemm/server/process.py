"""The server's process: its socket, its event loop, and its end."""

import asyncio
import gc
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from mirgemm.async_llm import AsyncLLM
from mirgemm.sampling_params import SamplingParams
from mirgemm.server import limits
from mirgemm.server.app import make_app
from mirgemm.server.service import Service

_THREADS = 64  # for templates, tokenizers and grammars: enough that a few slow ones leave others free
_SWITCH_SECONDS = 0.0005  # how long the event loop may keep the interpreter lock from the engine; Python's is 5 ms
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that it is they who close it


def bound_socket(host: str, port: int) -> socket.socket:
    """Bound before the model is loaded, so that a port in use is found at once. It listens only in `serve`."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"The server cannot listen on {host!r}, port {port}: {error.strerror}") from None
    if sys.platform == "linux":  # the kernel drops a client that has stopped reading
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * limits.STALL_SECONDS)
    return listener


def serve(
    llm: AsyncLLM, listener: socket.socket, name: str, api_key: str | None = None, max_queue: int = limits.DEFAULT_QUEUE
) -> None:
    """Returns after a SIGTERM, once the requests that were running have been answered."""
    if not llm.has_tokenizer:
        raise ValueError(f"A server needs a tokenizer, and {llm.name} has no tokenizer.json.")
    config = uvicorn.Config(
        make_app(Service(llm, name, max_queue), api_key),
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    sys.setswitchinterval(_SWITCH_SECONDS)
    with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        runner.get_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        # The first grammar builds a table of the vocabulary, and holds the interpreter lock while it does.
        runner.run(llm.generate([0], SamplingParams(max_tokens=0, regex="a")))
        gc.freeze()  # a full collection of all that was loaded would stall every stream
        server = uvicorn.Server(config)
        # uvicorn has its own handler while it runs, and then raises the signal again.
        signal.signal(signal.SIGTERM, server.handle_exit)
        listener.listen(config.backlog)
        host, port = listener.getsockname()[:2]
        print(f"Serving {name} on http://{f'[{host}]' if ':' in host else host}:{port}", file=sys.stderr, flush=True)
        runner.run(server.serve([listener]))
