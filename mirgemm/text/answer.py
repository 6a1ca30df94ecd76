"""The text of one request as its tokens arrive: without reasoning, and cut at a stop string."""

from collections.abc import Sequence

from mirgemm.text.reasoning import Splitter
from mirgemm.text.tokenizer import Detokenizer


class Answer:
    """`pieces` only grows, and never by half a character or by what may turn out to be a stop string.

    Unless it is streamed or has stop strings, the text is decoded once, at the end.
    """

    def __init__(
        self, detokenizer: Detokenizer, stop: Sequence[str], splitter: Splitter | None, streamed: bool
    ) -> None:
        self.pieces: list[str] = []
        self.splitter = splitter
        self._detokenizer, self._stop, self._eager = detokenizer, stop, streamed or bool(stop)
        self._held, self._stopped = "", False

    @property
    def is_answering(self) -> bool:
        return self.splitter is None or self.splitter.answering

    def add(self, token: int) -> bool:
        """Returns whether a stop string has ended the text."""
        if self.splitter is None or self.splitter.is_answer(token):
            self._detokenizer.pending.append(token)
            if self._eager:
                self._read(final=False)
        return self._stopped

    def close(self) -> bool:
        """Gives out what was held back, and returns what `add` does."""
        if not self._stopped:
            self._read(final=True)
        return self._stopped

    def _read(self, final: bool) -> None:
        text = self._held + self._detokenizer.read(final)
        if found := [place for stop in self._stop if (place := text.find(stop)) >= 0]:
            safe, self._stopped = min(found), True
        else:
            safe = len(text) if final else min((_overlap(text, stop) for stop in self._stop), default=len(text))
        if safe:
            self.pieces.append(text[:safe])
        self._held = text[safe:]


def _overlap(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    place = text.find(stop[0], max(0, len(text) - len(stop)))
    while place >= 0 and not stop.startswith(text[place:]):
        place = text.find(stop[0], place + 1)
    return len(text) if place < 0 else place
