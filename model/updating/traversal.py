"""Finding the tensors that a model holds."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass

from torch import Tensor


def tensors_in(value: object) -> Iterator[Tensor]:
    """Through containers and this project's objects, which must form no circle. The order depends on no value."""
    if isinstance(value, Tensor):
        yield value
        return
    if isinstance(value, list | tuple | dict):
        inner = list(value.values() if isinstance(value, dict) else value)
    elif is_dataclass(value):
        inner = [getattr(value, field.name) for field in fields(value)]
    elif type(value).__module__.startswith("mirgemm."):
        inner = list(getattr(value, "__dict__", {}).values())
    else:
        return
    for each in inner:
        yield from tensors_in(each)
