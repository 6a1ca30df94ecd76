"""The progress bar of a call with many prompts."""

from time import monotonic
from typing import Any, Self

from tqdm import tqdm

_PATIENCE_SECONDS = 2


class Progress:
    """With `use_tqdm=None`, it appears once several prompts have taken a while.

    Until then tqdm is not touched: all of its bars share one lock, which an interrupted caller could leave held.
    """

    def __init__(self, total: int, use_tqdm: bool | None) -> None:
        if use_tqdm not in (None, True, False):
            raise ValueError(f"use_tqdm must be True, False or None, not {use_tqdm!r}.")
        self._total, self._wanted = total, total > 1 if use_tqdm is None else use_tqdm
        self._due = monotonic() + (0 if use_tqdm else _PATIENCE_SECONDS)
        self._bar: Any = None

    def show(self, done: int) -> None:
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif self._wanted and monotonic() >= self._due:
            self._bar = tqdm(desc="Generating", total=self._total, initial=done, unit="prompt")

    def __enter__(self) -> Self:
        self.show(0)
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
