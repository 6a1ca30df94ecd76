"""Checked access to the fields of a request's body."""

import reprlib
from collections.abc import Mapping
from typing import Any, NoReturn

from mirgemm.server.errors import ApiError

_KINDS = {bool: "true or false", str: "a string", list: "an array", dict: "an object"}


class Fields:
    """Each field is taken once, and `finish` refuses any that was not. A null counts as absent."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self._values = {name: value for name, value in values.items() if value is not None}
        self._left, self._prefix = dict(self._values), prefix

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def take(self, name: str, kind: type = object, default: Any = None) -> Any:
        if name in self._values and not isinstance(self._values[name], kind):
            self.refuse(name, _KINDS[kind])
        return self._left.pop(name, default)

    def require(self, name: str, kind: type = object) -> Any:
        if name not in self._values:
            raise ApiError(f"{self._prefix}{name} is required.", self._prefix + name, code="missing_required_parameter")
        return self.take(name, kind)

    def number(self, name: str, least: float, most: float, whole: bool = False) -> Any:
        value = self.take(name)
        if value is not None and not (type(value) in (int, int if whole else float) and least <= value <= most):
            self.refuse(name, f"{'an integer' if whole else 'a number'} from {least} to {most}")
        return value

    def items(self, name: str, most: int) -> list[Any] | None:
        items: list[Any] | None = self.take(name, list)
        if items and len(items) > most:
            self.refuse(name, f"an array of at most {most} items")
        return items

    def section(self, name: str) -> "Fields":
        return Fields(self.take(name, dict, {}), f"{self._prefix}{name}.")

    def only(self, name: str, *allowed: object) -> None:
        """For a field of OpenAI's that has other values, which ask for something that is not done here."""
        if name in self._values and self.take(name) not in allowed:
            message = f"{self._prefix}{name} is not supported as {reprlib.repr(self._values[name])}."
            raise ApiError(message, self._prefix + name, code="unsupported_value")

    def refuse(self, name: str, expected: str) -> NoReturn:
        found = reprlib.repr(self._values.get(name))
        raise ApiError(f"{self._prefix}{name} must be {expected}, not {found}.", self._prefix + name)

    def finish(self) -> None:
        for name in self._left:
            param = f"{self._prefix}{name:.100}"
            raise ApiError(f"{param} is not a field that is supported here.", param, code="unsupported_parameter")
