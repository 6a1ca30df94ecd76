"""How much one request may ask, and the reading of a body within those limits."""

import json
from typing import Any, NoReturn

from mirgemm.server.errors import ApiError

MAX_BODY_BYTES = 8 << 20
MAX_NESTING = 128
MAX_SAMPLES = 128  # `n`
MAX_CHOICES = 1024  # `n` times the number of prompts
MAX_TOP_LOGPROBS = 20
MAX_ENTRIES = 1 << 21  # with logprobs or echo: the tokens of all choices, each with its likeliest ones
MAX_STOPS, MAX_STOP_CHARACTERS = 64, 1024
MAX_TOKEN_IDS = 1024  # in `logit_bias` or `stop_token_ids`
MAX_TOOLS = 512
DEFAULT_QUEUE = 2048  # choices that are running or waiting
STALL_SECONDS = 60  # for a client to send its body, or to take any of its response


def check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(f"The body is larger than the limit of {MAX_BODY_BYTES} bytes.", status=413)


def parse_body(data: bytes) -> dict[str, Any]:
    check_size(len(data))
    too_deep = ApiError(f"The body is nested more deeply than the limit of {MAX_NESTING}.")
    try:
        body = json.loads(data, parse_constant=_refuse_constant)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(body, dict):
        raise ApiError("The body must be a JSON object.")
    if data.count(b"[") + data.count(b"{") > MAX_NESTING and is_too_deep(body):
        raise too_deep
    return body


def is_too_deep(value: dict[str, Any]) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        items = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in items if isinstance(item, dict | list)]
    return bool(level)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")
