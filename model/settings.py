"""Checked access to the JSON files of a checkpoint."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from .errors import CheckpointError


@dataclass(frozen=True)
class Settings:
    """A JSON object, and where it stands for messages. A null counts as absent; a getter with no default requires."""

    values: Mapping[str, Any]
    where: str = "config.json: "

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        return self.values[key] if key in self else default

    def refuse(self, key: str, expected: str) -> NoReturn:
        found = f"{self.values[key]!r:.200}" if key in self else "missing"
        raise CheckpointError(f"{self.where}{key} is {found}; expected {expected}")

    def forbid(self, key: str, feature: str) -> None:
        if self.get(key):
            self.refuse(key, f"it to be unset: mirgemm does not support {feature}")

    def integer(self, key: str, default: int | None = None, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not least <= value <= most or value != int(value):
            self.refuse(key, f"a whole number from {least} to {most}")
        return int(value)

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.refuse(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            self.refuse(key, "true or false")
        return bool(value)

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        """One of the lower-case `choices`, however it was capitalised."""
        value = str(self.get(key, default)).lower()
        if value not in choices:
            self.refuse(key, f"one of {', '.join(choices)}")
        return value

    def items(self, key: str, kind: type) -> list[Any]:
        values = self.get(key, [])
        if not isinstance(values, list) or not all(isinstance(value, kind) for value in values):
            self.refuse(key, f"a list of {kind.__name__}")
        return values

    def section(self, key: str) -> "Settings":
        values = self.get(key, {})
        if not isinstance(values, Mapping):
            self.refuse(key, "an object")
        return Settings(values, f"{self.where}{key}.")

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Settings":
        return Settings({**defaults, **self.values}, self.where)
