from types import SimpleNamespace

import pytest
from chat_support import byte_level
from engine_support import edit_json

from mirgemm.model.checkpoint import Checkpoint
from mirgemm.text.tokenizer import Tokenizer


def test_a_huge_text_is_refused_from_its_beginning():
    backend, lengths = byte_level().backend, []

    def encode(texts, **options):
        lengths.append(len(texts[0]))
        return backend.encode_batch_fast(texts, **options)

    with pytest.raises(ValueError, match="more than 100 tokens, and max_model_len is 100"):
        Tokenizer(SimpleNamespace(encode_batch_fast=encode), {}).encode("a" * 15_000_000, limit=100)
    assert sum(lengths) < 10_000


def test_a_long_text_of_few_tokens_is_not():
    word = "a" * 100
    assert len(byte_level(added=[word]).encode(word * 100, limit=100)) == 100


def test_tokens_that_only_the_config_adds(talker, caplog):
    added = {1: {"content": "<s>", "special": False}, 3: {"content": "<taken>"}, 258: {"content": "<cite>"}}
    edit_json(talker / "tokenizer_config.json", added_tokens_decoder=added)
    json = Checkpoint.open(talker).json
    tokenizer = Tokenizer.load(SimpleNamespace(folder=talker, json=json, description=SimpleNamespace(vocab_size=320)))
    assert tokenizer.encode("<cite>") == [1, 258] and tokenizer.decode([1, 257, 258]) == "<s><cite>"
    assert "<taken>" in caplog.text
