"""The names, globs and `re:` patterns by which quantization configs, and users, pick layers."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from ..errors import CheckpointError
from .tensors import spellings


def matches(patterns: Iterable[str], name: str) -> bool:
    """Whether a `re:` pattern matches the start of the module's name, or a name or glob does any run of its parts."""
    return any(_matches(pattern, name) for pattern in patterns)


def matches_layer(patterns: Iterable[str], name: str) -> bool:
    """As `matches`, for a layer of the text model, under any of the names that a multimodal model may give it."""
    names = spellings(name)
    return any(_matches(pattern, each) for pattern in patterns for each in names)


def _matches(pattern: str, name: str) -> bool:
    if not pattern.startswith("re:"):
        return fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")
    try:
        return re.match(pattern[3:], name) is not None
    except re.error as error:
        raise CheckpointError(f"The pattern {pattern!r} is invalid: {error}") from None
