"""Text as tokens arrive: characters, stop strings, reasoning and calls of tools."""

import json

import pytest
from chat_support import FAMILIES, GEMMA, HARMONY, THINK, byte_level, calls_of, sentencepiece, tool_use
from hypothesis import given
from hypothesis import strategies as st

from mirgemm.text.chat import Turn
from mirgemm.text.reply import Reply

BYTES, PIECES = byte_level(special=["<|turn|>"]), sentencepiece()


def stream(tokenizer, tokens, prompt="", **options):
    """The finished reply and its pieces, token by token. They must join to what one `add` of all tokens gives."""
    tokens, prompt = (tokenizer.encode(each) if isinstance(each, str) else each for each in (tokens, prompt))
    streamed, whole = Reply(tokenizer, prompt, **options), Reply(tokenizer, prompt, **options)
    pieces = [*(streamed.add([token]) for token in tokens), streamed.finish()]
    whole.add(tokens), whole.finish()
    assert "".join(piece.text for piece in pieces) == whole.text
    assert "".join(piece.reasoning for piece in pieces) == (whole.reasoning or "")
    assert [call for piece in pieces for call in piece.tool_calls] == whole.tool_calls
    assert streamed.token_count == whole.token_count
    return whole, [piece.text for piece in pieces if piece.text]


def chat(family, reply, choice="auto", **options):
    return stream(FAMILIES[family][0], reply, turn=Turn(True, tool_use(family, choice)), **options)[0]


@given(st.text("ab é🙂", max_size=30), st.text("ab é🙂", min_size=1, max_size=3), st.booleans())
def test_the_text_ends_at_the_stop_string(text, stop, include):
    reply, _ = stream(BYTES, text, stop=[stop], include_stop_str_in_output=include)
    before, found, _ = text.partition(stop)
    assert (reply.text, reply.stop_string) == (before + found * include, found or None)
    assert reply.token_count == len((before + found).encode())


@given(st.lists(st.integers(0, 260), max_size=20))
def test_any_tokens_give_the_librarys_text(ids):
    assert stream(BYTES, ids)[0].text == BYTES.decode(ids) == BYTES.backend.decode(ids)
    assert stream(BYTES, ids, skip_special_tokens=False)[0].text == BYTES.backend.decode(ids, False)


def test_only_what_may_begin_a_stop_string_is_held_back():
    assert stream(BYTES, "xaaby", stop=["abc", "yz"])[1] == ["x", "a", "ab", "y"]


def test_a_stop_string_counts_only_after_min_tokens():
    assert [stream(BYTES, "a.!b.!c", stop=[".!"], min_tokens=n)[0].text for n in (2, 3, 6)] == ["a", "a.!b", "a.!b.!c"]


@pytest.mark.parametrize(
    ("stop", "text"), [("<|turn|>", "a"), ("<|turn|>c", "ab"), ("<|turn|>x", "abc"), ("<", "abc"), ("ab", "")]
)
def test_special_tokens_in_stop_strings(stop, text):
    assert stream(BYTES, "a<|turn|>b<|turn|>c", stop=[stop])[0].text == text


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES])
def test_characters_that_are_cut_or_broken(tokenizer):
    face = tokenizer.encode("🙂")
    assert stream(tokenizer, [*face[2:], *tokenizer.encode("!")], [*face, *face[:2]])[1] == ["🙂", "!"]
    assert stream(tokenizer, "\nok", "a鸚鵡鸚")[0].text == "\nok"
    assert stream(tokenizer, [*face, *face[:3]])[1] == ["🙂", "\ufffd"]
    assert stream(tokenizer, "\ufffd" * 3)[1] == ["\ufffd"] * 3


def test_sentencepiece_drops_only_the_first_space_of_a_chat():
    ids = list(map(PIECES.token_id, ["▁two", "</s>", "▁one", "▁", "<0xC3>", "<0xA9>"]))
    assert (
        stream(PIECES, ids, "a")[0].text
        == stream(PIECES, ids, turn=Turn(True), structured=True)[0].text
        == " two one é"
    )
    assert stream(PIECES, ids, turn=Turn(True))[0].text == PIECES.decode(ids) == "two one é"


ANALYSIS, START = "<|channel|>analysis<|message|>so. STOP", "<|start|>assistant"


@pytest.mark.parametrize(
    ("marks", "prompt", "said", "reasoning", "text"),
    [
        (THINK, "", "<think>\nso. STOP\n</think>\n\nYes STOP!", "so. STOP", "Yes "),
        (THINK, "<think>\n", "so</think>\n\nYes", "so", "Yes"),
        (THINK, "<think>\n\n</think>\n\n", "Yes", None, "Yes"),
        (THINK, "<think> then:", "Write <think> first", None, "Write <think> first"),
        (THINK, "", "  indented", None, "  indented"),
        (THINK, "", "\n<think>cut sh", "cut sh", ""),
        (GEMMA, "", "<|channel>thought\nso<channel|>Yes", "so", "Yes"),
        (GEMMA, "", "<|channel>though<channel|>Yes", "though", "Yes"),
        (HARMONY, START, f"{ANALYSIS}<|end|>{START}<|channel|>final<|message|>Yes", "so. STOP", "Yes"),
        (HARMONY, f"{START}<|channel|>final<|message|>", "Yes", None, "Yes"),
        (HARMONY, START, f"{ANALYSIS}<|end|>{START}<|channel|>final Yes", "so. STOP", "Yes"),
        (HARMONY, START, f"{ANALYSIS}<|end|>{START}<|channel|>fin", "so. STOP", ""),
        (HARMONY, START, f"{ANALYSIS}<|channel|>final<|constrain|>json<|message|>Yes", "so. STOP", "Yes"),
        (HARMONY, START, "Yes, " * 60, None, "Yes, " * 60),
        (HARMONY, START, "<|channel|>commentary<|message|>a<|end|><|channel|>final<|message|>b", None, "a\nb"),
        (
            HARMONY,
            START,
            f"{ANALYSIS}<|end|>{START}<|channel|>commentary to=functions.f<|constrain|>json<|message|>{{}}",
            "so. STOP\nto=functions.f\n{}",
            "",
        ),
    ],
)
def test_reasoning_is_kept_apart(marks, prompt, said, reasoning, text):
    tokenizer = byte_level(added=marks) if marks == THINK else byte_level(special=marks)
    reply, _ = stream(tokenizer, said, prompt, turn=Turn(True), stop=["STOP"])
    assert (reply.reasoning, reply.text) == (reasoning, text)


def test_a_plain_prompt_has_no_reasoning_and_a_continued_message_goes_on():
    tokenizer = byte_level(added=THINK)
    assert stream(tokenizer, "<think>a</think>b")[0].text == "<think>a</think>b"
    reply, _ = stream(tokenizer, "a</think>b", "<think>well, let me see", turn=Turn(True, continued=17))
    assert (reply.reasoning, reply.text) == ("a", "b")
    assert stream(tokenizer, "\n- b", "- a", turn=Turn(True, continued=3))[0].text == "\n- b"


AWKWARD = ["a", "é", " ", "\n", '"', "\\", "{", "}", ",b:", "7", "null", "<tool_call>", "</tool_call>", "[TOOL_CALLS]"]


@pytest.mark.parametrize("family", FAMILIES)
@given(cities=st.lists(st.lists(st.sampled_from(AWKWARD), max_size=5).map("".join), min_size=1, max_size=3))
def test_calls_come_back_as_they_were_written(family, cities):
    reply = chat(family, "Let me see." + "".join(map(FAMILIES[family][2], cities)))
    assert calls_of(reply) == [("weather", {"city": city, "days": 3}) for city in cities]
    assert reply.text == "Let me see." and len({call.id for call in reply.tool_calls}) == len(cities)


@pytest.mark.parametrize("family", FAMILIES)
@given(data=st.data())
def test_any_mixture_of_marks_streams_as_it_reads(family, data):
    tokenizer, _, call = FAMILIES[family]
    whole, marks = call("Oslo"), [each.content for each in tokenizer.added.values()]
    parts = st.sampled_from([whole, whole[:30], whole[30:], *marks, *marks, *AWKWARD])
    tokens = tokenizer.encode("".join(data.draw(st.lists(parts, max_size=12))))
    stop = data.draw(st.lists(st.sampled_from(["7", "a\n", *marks]), max_size=2))
    reply = chat(family, tokens[: data.draw(st.integers(len(tokens) // 2, len(tokens)))], stop=stop)
    assert all(isinstance(json.loads(each.arguments), dict) for each in reply.tool_calls)
    (reply.text + (reply.reasoning or "")).encode()  # no stand-in of a special token gets out


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_that_is_malformed_cut_short_or_not_asked_for_is_text(family):
    call = FAMILIES[family][2]("Oslo")
    cut, malformed = call[: call.index("Oslo") + 2], call.replace("3", "3 3").replace("=days>", "")
    for said, choice in (cut, "auto"), (malformed, "auto"), (call, None), (call, "none"):
        reply = chat(family, said, choice)
        if family == "harmony":
            said = "to=functions.weather\n" + said.partition("<|message|>")[2].removesuffix("<|call|>")
        assert not reply.tool_calls and (reply.text or reply.reasoning) == said


@pytest.mark.parametrize(
    ("family", "said", "text", "calls"),
    [
        ("hermes", '<tool_call>{"name": "now"}</tool_call>\n<tool_call>{"name": "now"}', "", [("now", {})] * 2),
        ("hermes", 'a\n<tool_call>{"name": "f", "arguments": "{\\"x\\": 1}"}</tool_call>b', "a\nb", [("f", {"x": 1})]),
        ("hermes", '<tool_call>?</tool_call><tool_call>{"name": "f"}', "<tool_call>?</tool_call>", [("f", {})]),
        ("hermes", '<tool_call>{"name": "f", "x": 1}', '<tool_call>{"name": "f", "x": 1}', []),
        ("hermes", " a < b \n", " a < b \n", []),
        ("llama", '{"name": "now", "parameters": {}}; {"name": "now", "parameters": {}}', "", [("now", {})] * 2),
        ("llama", '{"name": "Ada"}', '{"name": "Ada"}', []),
        ("mistral", '[TOOL_CALLS][{"name": "a", "arguments": {}}, {"name": "b"}] So.', "So.", [("a", {}), ("b", {})]),
        ("xml", "<tool_call><function=f><parameter=x>[1]</parameter><parameter=y>True</parameter></function>", "",
         [("f", {"x": [1], "y": True})]),
        ("gemma", '<|tool_call>call:f{a:[{b c:<|"|><|"|>},-1.5,None],d:true}<tool_call|>', "",
         [("f", {"a": [{"b c": ""}, -1.5, None], "d": True})]),
        ("harmony", " to=functions.now<|channel|>commentary json<|message|>{}", "", [("now", {})]),
    ],
)  # fmt: skip
def test_what_models_also_write(family, said, text, calls):
    reply = chat(family, said)
    assert (reply.text, calls_of(reply)) == (text, calls)
