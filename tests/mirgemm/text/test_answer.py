"""Text as tokens arrive: characters, stop strings and reasoning."""

import pytest
import tokenizers
from engine_support import HARMONY, THINK, byte_tokenizer, saying, talking
from hypothesis import given
from hypothesis import strategies as st

from mirgemm import LLM
from mirgemm.text.answer import Answer
from mirgemm.text.tokenizer import Detokenizer, Tokenizer

BYTES = Tokenizer(byte_tokenizer(), {})
HELLO = [{"role": "user", "content": "<think>"}]


def pieces_of(tokenizer, ids, stop=(), context=(), streamed=True):
    answer = Answer(Detokenizer(tokenizer, context), stop, None, streamed)
    any(map(answer.add, ids))
    answer.close()
    return answer.pieces


@given(st.text("ab é🙂", max_size=30), st.text("ab é🙂", min_size=1, max_size=3))
def test_the_pieces_join_to_the_text_before_the_stop_string(text, stop):
    assert "".join(pieces_of(BYTES, list(text.encode()), [stop])) == text.partition(stop)[0]


@given(st.lists(st.integers(0, 255), max_size=20))
def test_any_bytes_give_the_same_text_streamed_or_not(ids):
    assert "".join(pieces_of(BYTES, ids)) == "".join(pieces_of(BYTES, ids, streamed=False)) == BYTES.decode(ids)


def test_only_what_may_begin_a_stop_string_is_held_back():
    assert pieces_of(BYTES, list(b"xaaby"), ["abc", "yz"]) == ["x", "a", "ab", "y"]


def test_a_character_that_the_prompt_began():
    assert pieces_of(BYTES, list("🙂!".encode()[2:]), context=list("a🙂".encode()[:3])) == ["🙂", "!"]


@pytest.mark.parametrize("streamed", [False, True])
def test_sentencepiece_spaces_and_byte_tokens(streamed):
    names = ["<s>", "▁one", "▁two", "▁", "<0xC3>", "<0xA9>"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({name: id for id, name in enumerate(names)}, []))
    backend.add_special_tokens(["<s>"])
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    tokenizer, ids = Tokenizer(backend, {}), [2, 0, 1, 3, 4, 5, 4, 5, 2]
    assert "".join(pieces_of(tokenizer, ids, context=[0, 1], streamed=streamed)) == " two one éé two"
    assert "".join(pieces_of(tokenizer, ids, streamed=streamed)) == "two one éé two"
    assert "".join(pieces_of(tokenizer, [3, 1], streamed=streamed)) == " one"


GEMMA = "<|channel>", "<channel|>"
ANALYSIS = "<|channel|>analysis<|message|>so. STOP<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("markers", "prompt_end", "reply", "reasoning", "text"),
    [
        (THINK, "", "<think>\nso. STOP\n</think>\n\nYes STOP!", "so. STOP", "Yes "),
        (THINK, "<think>\n", "so</think>\n\nYes", "so", "Yes"),
        (THINK, "<think>\n\n</think>\n\n", "Yes", None, "Yes"),
        (THINK, "", "Write <think> first", None, "Write <think> first"),
        (THINK, "", "  indented", None, "  indented"),
        (THINK, "", "\n<think>cut sh", "cut sh", ""),
        (GEMMA, "", "<|channel>thought\nso<channel|>Yes", "so", "Yes"),
        (HARMONY, "<|start|>assistant", f"{ANALYSIS}<|channel|>final<|message|>Yes<|return|>!", "so. STOP", "Yes"),
        (HARMONY, "<|start|>assistant<|channel|>final<|message|>", "Yes", None, "Yes"),
        (
            HARMONY,
            "<|start|>assistant",
            f"{ANALYSIS}<|channel|>commentary to=functions.f<|constrain|>json<|message|>{{}}<|call|>!",
            "so. STOP\nto=functions.f\n{}",
            "",
        ),
    ],
)
def test_reasoning_is_kept_apart(tmp_path, markers, prompt_end, reply, reasoning, text):
    template = "{{ messages[0].content }}" + ("<|end|>" if markers == HARMONY else " then:") + "{{ ending }}"
    llm = LLM(talking(tmp_path / "model", markers=markers, template=template), device="cpu", kv_cache_tokens=256)
    arguments = HELLO, saying(reply, markers, stop="STOP"), None, {"ending": prompt_end}
    (result,) = llm.chat(*arguments)
    assert (result.reasoning, result.text) == (reasoning, text)
    assert "".join(llm.stream(*arguments)) == text


def test_a_plain_prompt_has_no_reasoning(tmp_path):
    llm = LLM(talking(tmp_path / "model", markers=THINK), device="cpu", kv_cache_tokens=256)
    (result,) = llm.generate("a", saying("<think>a</think>b", THINK))
    assert (result.reasoning, result.text) == (None, "<think>a</think>b")
