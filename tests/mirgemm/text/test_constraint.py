"""Grammars and the budget for reasoning, followed by a model that draws any token that they allow."""

import json
import random
import re
import string

import numpy as np
import pytest
from chat_support import EOS, FAMILIES, HARMONY, THINK, TOOLS, WEATHER, byte_level, calls_of, tool_use

from mirgemm.text.chat import Turn
from mirgemm.text.constraint import Constraints
from mirgemm.text.reply import Reply

pytest.importorskip("llguidance")
jsonschema = pytest.importorskip("jsonschema")


def draw(tokenizer, wish="", seed=0, prompt="", limit=400, structured=True, tools=None, **options):
    """The reply of a model that says `wish` where it may, and whether it stopped."""
    wish, prompt, chance = tokenizer.encode(wish), tokenizer.encode(prompt), random.Random(seed)
    size = tokenizer.backend.get_vocab_size()
    constraint = Constraints(tokenizer, size, {EOS}).new(prompt, Turn(True, tools), **options)
    reply = Reply(tokenizer, prompt, Turn(True, tools), structured=structured)
    for step in range(limit):
        allowed = range(size)
        if constraint.active:
            bits = np.unpackbits(constraint.masks([constraint]).view(np.uint8), bitorder="little")
            allowed = np.flatnonzero(bits[:size]).tolist()
        token = wish[step] if step < len(wish) and wish[step] in allowed else chance.choice(allowed)
        stopped = constraint.accept(token) or token == EOS
        reply.add([token])
        if stopped:
            break
    reply.finish()
    return reply, stopped


@pytest.mark.parametrize("family", FAMILIES)
def test_a_required_call_fits_its_tool(family):
    tokenizer, names = FAMILIES[family][0], set()
    for seed in range(12):
        reply, stopped = draw(tokenizer, seed=seed, limit=2000, tools=tool_use(family, "required"))
        assert stopped and reply.tool_calls and not reply.text
        for name, arguments in calls_of(reply):
            jsonschema.validate(arguments, WEATHER if name == "weather" else {"const": {}})
            names.add(name)
        reply, _ = draw(tokenizer, seed=seed, tools=tool_use(family, TOOLS[0]), thinking_token_budget=3)
        assert [name for name, _ in calls_of(reply)] == ["weather"]
    assert names == {"weather", "now"}


@pytest.mark.parametrize("family", ["hermes", "xml", "llama", "mistral", "mistral's list", "gemma"])
@pytest.mark.parametrize("city", ["Oslo", "", 'a"\n<'])
def test_a_required_call_may_be_written_as_the_model_would(family, city):
    tokenizer, _, call = FAMILIES[family]
    reply, _ = draw(tokenizer, call(city) + "</s>", tools=tool_use(family, "required"))
    assert calls_of(reply) == [("weather", {"city": city, "days": 3})]


@pytest.mark.parametrize("family", ["hermes", "xml", "mistral", "gemma"])
def test_a_strict_tool_holds_if_it_is_called(family):
    tokenizer, _, call = FAMILIES[family]
    tools = tool_use(family, tools=[{"name": "weather", "parameters": WEATHER, "strict": True}])
    assert draw(tokenizer, "No <need>.</s>", tools=tools)[0].text == "No <need>."
    reply, _ = draw(tokenizer, "So.\n" + call("Llanfairpwll"), tools=tools, limit=2000)
    assert reply.text == "So." and calls_of(reply)[0][1]["city"] == "Llanfa"


def test_an_answer_in_json_may_begin_as_a_bare_call_does():
    schema, answer = {"properties": {"name": {"type": "string"}}}, '{"name": "Ada"}'
    reply, _ = draw(FAMILIES["llama"][0], answer, json_schema=json.dumps(schema), tools=tool_use("llama"))
    assert reply.text == answer


@pytest.mark.parametrize("family", ["hermes", "llama", "harmony"])
def test_with_a_schema_and_tools_a_reply_is_one_or_the_other(family):
    options = {"json_schema": '{"const": 7}', "tools": tool_use(family), "thinking_token_budget": 2}
    replies = [draw(FAMILIES[family][0], seed=seed, **options)[0] for seed in range(12)]
    assert {(reply.text, bool(reply.tool_calls)) for reply in replies} == {("7", False), ("", True)}


@pytest.mark.parametrize(
    ("wish", "grammar", "text"),
    [
        ("", {"regex": "a<think>b</think>"}, "a<think>b</think>"),
        ("", {"json_schema": '{"const": "</s>"}'}, '"</s>"'),
        ("<think>a</s></think>", {"regex": "\n b"}, "\n b"),
        ("b|", {"choice": ["a.", "b|🙂", *map(str, range(3000))]}, "b|🙂"),
        ('"no"', {"json_schema": '{"name": "n", "strict": true, "schema": {"const": 7}}'}, "7"),
    ],
)
def test_the_text_is_the_grammars(wish, grammar, text):
    reply, stopped = draw(byte_level(added=THINK), wish, **grammar)
    assert (reply.text, stopped) == (text, True)


def test_a_union_whose_tags_have_defaults():
    kinds = {
        kind: {"type": "object", "properties": {"kind": {"const": kind}, "x": {"const": 1}}, "required": ["x"]}
        | {"additionalProperties": False}
        for kind in "ab"
    }
    union = {"oneOf": [{"$ref": f"#/$defs/{kind}"} for kind in kinds], "discriminator": {"propertyName": "kind"}}
    schema = json.dumps(union | {"$defs": kinds})
    texts = {draw(byte_level(), seed=seed, json_schema=schema)[0].text for seed in range(8)}
    assert texts == {'{"kind": "a", "x": 1}', '{"kind": "b", "x": 1}'}


@pytest.mark.parametrize("grammar", [{}, {"regex": "ok"}])
@pytest.mark.parametrize("budget", [0, 3])
@pytest.mark.parametrize(
    ("tokenizer", "opening"),
    [(byte_level(added=THINK), "<think>"), (byte_level(special=HARMONY), "<|channel|>analysis<|message|>")],
)
def test_the_budget_ends_the_reasoning(tokenizer, opening, budget, grammar):
    for prompt, wish in ("", opening + "x" * 60), (opening, "x" * 60):
        reply, _ = draw(tokenizer, wish, 0, prompt, 60, bool(grammar), thinking_token_budget=budget, **grammar)
        assert (reply.reasoning or "") == "x" * budget and re.fullmatch("ok" if grammar else "x+", reply.text)


def test_a_grammar_that_cannot_be_followed_is_a_short_error():
    chance = random.Random(0)
    words = {"".join(chance.choices(string.ascii_lowercase, k=chance.randint(2, 12))) for _ in range(4000)}
    with pytest.raises(ValueError, match="regex") as error:
        draw(byte_level(words=sorted(words)), regex=r"Answer: (.{1,80}\s?){20}END")
    assert len(str(error.value)) < 400


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"$defs": {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(3000)}}, r"a \$ref in 3002 objects"),
        (nested(100), "nested more deeply"),
        ({"const": "a" * 300_000}, "characters"),
        ({"properties": {str(name): {} for name in range(5000)}}, "5002 objects"),
        ({"enum": []}, "cannot be used: failed to compile"),
    ],
)
def test_a_schema_past_a_limit_is_refused(schema, message):
    with pytest.raises(ValueError, match=f"json_schema.*{message}"):
        draw(byte_level(), json_schema=json.dumps(schema))


@pytest.mark.parametrize(
    ("choice", "tools"), [("required", []), ("any", TOOLS), ({"function": {"name": "x"}}, TOOLS), ("auto", [{}])]
)
def test_a_bad_tool_choice_is_refused(choice, tools):
    with pytest.raises(ValueError, match="tool"):
        tool_use("hermes", choice, tools)
