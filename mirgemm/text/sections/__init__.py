"""How chat models set their reasoning apart from their answer."""

from mirgemm.text.sections.brackets import BRACKETS, Brackets
from mirgemm.text.sections.channels import HARMONY, Channels
from mirgemm.text.sections.splitter import Section, Splitter
from mirgemm.text.tokenizer import Tokenizer

__all__ = ["Section", "Splitter", "splitter_for"]


def splitter_for(tokenizer: Tokenizer) -> Splitter:
    """A new splitter for the marks that this vocabulary has."""
    if all(tokenizer.token_id(mark) is not None for mark in HARMONY):
        return Channels(tokenizer)
    for opening, label, closing in BRACKETS:
        first, last = tokenizer.token_id(opening), tokenizer.token_id(closing)
        if first is not None and last is not None:
            return Brackets(tokenizer, first, label, last)
    return Splitter()
