"""A made-up tokenizer for random weights, as large as the model's own."""

import string
from itertools import chain, count, islice, product
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_MARKS = "<|im_start|>", "<|im_end|>"
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Byte-level BPE. Its other tokens are a space and one letter, then two, and so on: each merges one more letter."""
    bytes_ = sorted(pre_tokenizers.ByteLevel.alphabet())
    if (room := vocab_size - len(bytes_) - len(_MARKS)) < 0:
        raise ValueError(f"A vocabulary of {vocab_size} is too small for a tokenizer; name a checkpoint that has one.")
    spellings = chain.from_iterable(product(string.ascii_lowercase, repeat=length) for length in count(1))
    words = ["Ġ" + "".join(letters) for letters in islice(spellings, room)]  # Ġ is byte-level BPE's space
    vocabulary = {name: token for token, name in enumerate([*bytes_, *words])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(list(_MARKS))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(_TEMPLATE, "utf-8")
