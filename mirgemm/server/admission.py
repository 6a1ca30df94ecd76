"""The limit on the server's queue, and the pace at which its streams are read."""

from collections.abc import Iterator
from contextlib import contextmanager

from mirgemm.server.errors import ApiError

# A chunk costs the event loop far more than a token does, and the engine's thread needs the same interpreter lock.
_CHUNKS_A_SECOND = 4000
_FEW_STREAMS = 32  # up to so many, each step's tokens go out at once
_LONGEST_PAUSE = 0.1


class Admission:
    def __init__(self, limit: int) -> None:
        self.limit, self.held = limit, 0

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        if self.held + count > self.limit:
            message = f"The server's queue is full, at its limit of {self.limit} choices. Try again later."
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        self.held += count
        try:
            yield
        finally:
            self.held -= count

    @property
    def pause(self) -> float:
        """Seconds for which a stream rests after a chunk. The tokens that arrive meanwhile make its next one."""
        return 0 if self.held <= _FEW_STREAMS else min(self.held / _CHUNKS_A_SECOND, _LONGEST_PAUSE)
