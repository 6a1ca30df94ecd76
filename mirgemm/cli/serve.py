"""Answer OpenAI's chat and completion requests over HTTP."""

import argparse
import os

from mirgemm.cli.arguments import add_engine_arguments, add_model_arguments, llm_options, positive_integer
from mirgemm.extras import require
from mirgemm.server.limits import DEFAULT_QUEUE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="default: 127.0.0.1, this machine alone")
    add("--port", type=_port, default=8000, help="default: 8000; 0 takes any free one")
    add("--api-key", metavar="KEY", help="guards all but /health (default: $MIRGEMM_API_KEY)")
    add("--served-model-name", metavar="NAME", help="what requests call the model (default: MODEL)")
    add("--max-queue", type=positive_integer, default=DEFAULT_QUEUE, metavar="N",
        help=f"choices running or waiting, past which a request gets 429 (default: {DEFAULT_QUEUE})")  # fmt: skip
    add("--seed", type=int, help="for the requests that have none")
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> None:
    api_key = os.environ.get("MIRGEMM_API_KEY") if args.api_key is None else args.api_key
    if api_key is not None and not (api_key := api_key.strip()):
        raise ValueError("The API key is empty. To serve without one, leave out --api-key and unset MIRGEMM_API_KEY.")
    for module in "fastapi", "uvicorn", "prometheus_client", "llguidance":
        require(module, extra="serve")

    from mirgemm.async_llm import AsyncLLM
    from mirgemm.server.process import bound_socket, serve

    with bound_socket(args.host, args.port) as listener:
        llm = AsyncLLM(args.model, seed=args.seed, **llm_options(args))
        try:
            serve(llm, listener, args.served_model_name or args.model, api_key, args.max_queue)
        finally:
            llm.close()


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a port from 0 to 65535, not {text!r}")
    return int(text)
