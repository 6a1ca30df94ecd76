"""Finds the calls in an answer that arrives in pieces."""

import re
from collections.abc import Sequence

from mirgemm.text.stops import overlap
from mirgemm.text.tools.format import Call, Schemas, ToolFormat


class CallScanner:
    """Gives text and whole calls, in order. A call that is malformed or cut short is text, with its marks.

    White space next to a call is layout, and is dropped unless text stands on both sides of it.
    """

    def __init__(self, format: ToolFormat, schemas: Schemas) -> None:
        self._format, self._schemas = format, schemas
        self._marks = [mark for mark in (format.opener, format.closer) if format.opener and mark]
        self._pattern = re.compile(f"({'|'.join(map(re.escape, self._marks)) or '(?!)'})")
        self._initials = {mark[0] for mark in self._marks}
        self._held = ""  # may begin a mark
        self._opener, self._body = "", list[str]()  # of the call being read
        self._spaces: list[str] = []
        self._in_call = self._after_call = self._has_text = False
        self._found: list[Call | str] = []

    def add(self, piece: str) -> Sequence[Call | str]:
        if not self._held and self._initials.isdisjoint(piece):
            self._plain(piece)
            return self._taken()
        *parts, last = self._pattern.split(self._held + piece)
        for text, mark in zip(parts[::2], parts[1::2], strict=True):
            self._plain(text)
            self._mark(mark)
        certain = min((overlap(last, mark) for mark in self._marks), default=len(last))
        self._plain(last[:certain])
        self._held = last[certain:]
        return self._taken()

    def add_message(self, body: str) -> Sequence[Call | str]:
        """For a format in which a call is a message of its own."""
        self._body = [body]
        self._end_call("")
        return self._taken()

    def flush(self) -> Sequence[Call | str]:
        self._plain(self._held)
        if self._in_call:
            self._end_call("")
        if not self._after_call:
            self._found += self._spaces
        self._held, self._spaces = "", []
        return self._taken()

    def _plain(self, text: str) -> None:
        if self._format.bare and not (self._has_text or self._after_call) and text.lstrip().startswith("{"):
            self._in_call = True
        if self._in_call:
            self._body.append(text)
        else:
            self._text(text)

    def _mark(self, mark: str) -> None:
        if self._in_call and self._format.in_string("".join(self._body)):
            self._body.append(mark)
        elif mark == self._format.opener:
            if self._in_call:
                self._end_call("")
            self._in_call, self._opener = True, mark
        elif self._in_call:
            self._end_call(mark)
        else:
            self._text(mark)

    def _end_call(self, closer: str) -> None:
        body, opener = "".join(self._body), self._opener
        self._in_call, self._opener, self._body = False, "", []
        try:
            items = self._format.parse(body, self._schemas)
        except (ValueError, RecursionError):
            items = [opener + body + closer]
        for item in items:
            if isinstance(item, str):
                self._text(item)
            else:
                self._found.append(item)
                self._after_call = True

    def _text(self, text: str) -> None:
        if words := text.rstrip():
            shown = "".join(self._spaces) + words
            self._found.append(shown.lstrip() if self._after_call and not self._has_text else shown)
            self._spaces, self._after_call, self._has_text = [], False, True
        self._spaces.append(text[len(words) :])

    def _taken(self) -> list[Call | str]:
        found, self._found = self._found, []
        return found
