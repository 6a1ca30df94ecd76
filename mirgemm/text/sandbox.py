"""Runs a chat template as transformers does, in jinja2's sandbox, and for a limited time."""

import json
from collections.abc import Mapping
from functools import lru_cache
from time import thread_time
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_SECONDS = 5  # of the processor's time
_MAX_REPEATED = 1 << 24  # the length of what `*` makes, and the bits of what `**` makes
_TICKS = 1024  # between two looks at the clock


class _Clock:
    """Each turn of a loop and each call is a tick: a template has no other way to go on for ever."""

    def __init__(self) -> None:
        self._deadline, self._ticks = thread_time() + MAX_SECONDS, 0

    def tick(self) -> None:
        self._ticks += 1
        if not self._ticks % _TICKS and thread_time() > self._deadline:
            raise TimeoutError(f"it ran for more than {MAX_SECONDS} seconds")


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**"])

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        context["_clock"].tick()
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        count, repeated = (right, left) if isinstance(right, int) else (left, right)
        if isinstance(repeated, int):
            size = repeated.bit_length() * (count if operator == "**" else 1)
        else:
            size = len(repeated) * count if isinstance(repeated, str | list | tuple) else 0
        if size > _MAX_REPEATED:
            raise OverflowError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's part for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@lru_cache(maxsize=8)
def compiled(source: str) -> Template:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
    environment.filters |= {"tojson": _to_json, "_tick": _Clock.tick}
    tree = environment.parse(source)
    for loop in list(tree.find_all(nodes.For)):
        tick = nodes.Filter(nodes.Name("_clock", "load"), "_tick", [], [], None, None)
        loop.body.insert(0, nodes.ExprStmt(tick).set_lineno(loop.lineno).set_environment(environment))
    return environment.from_string(tree, {"raise_exception": _raise_exception})


def rendered(template: Template, variables: Mapping[str, Any]) -> str:
    return template.render({**variables, "_clock": _Clock()})


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """jinja2's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
