"""Stop strings, in a text that arrives in pieces."""

from collections.abc import Mapping, Sequence

_SURROGATES = range(0xD800, 0xE000)


class Stops:
    """Cuts a text at its first stop string, and holds back what may turn out to begin one.

    A special token that is `hidden` from the text can still be, or be part of, a stop string. Such a token arrives as
    its character in `stand_ins`: a lone surrogate, which no decoded text has.
    """

    def __init__(self, strings: Sequence[str], hidden: Mapping[int, str], include: bool) -> None:
        self.found: str | None = None
        self._include, self._held = include, ""
        joined = "\0".join(strings)
        named = sorted((token for token, name in hidden.items() if name in joined), key=lambda t: -len(hidden[t]))
        self.stand_ins = dict(zip(named, map(chr, _SURROGATES), strict=False))
        self._erased = dict.fromkeys(map(ord, self.stand_ins.values()))
        self._strings = {string: string for string in strings}  # by each way in which it can arrive
        for string in strings:
            spelling = string
            for token, stand_in in self.stand_ins.items():
                spelling = spelling.replace(hidden[token], stand_in)
            self._strings[spelling] = string
        self._initials = {spelling[0] for spelling in self._strings}

    def add(self, piece: str, may_stop: bool) -> str:
        """Gives the text that is now certain. Only a stop string that ends in `piece` counts."""
        old, text = len(self._held), self._held + piece
        if self._initials.isdisjoint(text):
            return self.shown(text)
        places = ((text.find(each, max(0, old - len(each) + 1)), each) for each in self._strings if may_stop)
        if first := min((each for each in places if each[0] >= 0), default=None):
            self.found, self._held = self._strings[first[1]], ""
            return self.shown(text[: first[0]]) + (self.found if self._include else "")
        certain = min(overlap(text, each) for each in self._strings)
        self._held = text[certain:]
        return self.shown(text[:certain])

    def flush(self) -> str:
        held, self._held = self._held, ""
        return self.shown(held)

    def shown(self, text: str) -> str:
        return text.translate(self._erased) if self._erased else text


def overlap(text: str, string: str) -> int:
    """Where the longest end of `text` that begins `string` starts; the length of `text` if there is none."""
    place = text.find(string[0], max(0, len(text) - len(string)))
    while place >= 0 and not string.startswith(text[place:]):
        place = text.find(string[0], place + 1)
    return len(text) if place < 0 else place
