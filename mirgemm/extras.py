"""Libraries that only some users need."""

from importlib import import_module
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        remedy = f"Install it with: pip install 'mirgemm[{extra}]'"
        raise ImportError(f"This needs {module}, which cannot be imported ({error}). {remedy}") from error
