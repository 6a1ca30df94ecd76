"""Tiny tokenizers with the marks of each family, and replies in each format of tool calls."""

import json
import string

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from mirgemm.text.tokenizer import Tokenizer
from mirgemm.text.tools import format_for
from mirgemm.text.tools.choice import ToolUse

EOS = 0
THINK = "<think>", "</think>"
HARMONY = "<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>", "<|constrain|>"
GEMMA = "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "days": {"type": "integer", "enum": [1, 3]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "now"}},
]


def byte_level(special=(), added=(), words=()):
    names = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
    backend = tokenizers.Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["</s>", *special])
    backend.add_tokens([AddedToken(name, special=False, normalized=False) for name in added])
    return Tokenizer(backend, {})


def sentencepiece():
    """Anything but a to z is spelled in <0xNN> tokens."""
    names = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *string.ascii_lowercase, "▁one", "▁two", "▁"]
    backend = tokenizers.Tokenizer(models.BPE({name: id for id, name in enumerate(names)}, [], byte_fallback=True))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)
    backend.decoder = decoders.Sequence(list(steps))
    backend.add_special_tokens(["</s>"])
    return Tokenizer(backend, {})


def _quoted(city):
    return json.dumps(city, ensure_ascii=False)


# For each format: a tokenizer, what its template has, and the call weather(city=..., days=3) as its models write it.
FAMILIES = {
    "hermes": (
        byte_level(added=(*THINK, "<tool_call>", "</tool_call>")),
        "<tool_call>",
        lambda city: (
            f'<tool_call>\n{{"name": "weather", "arguments": {{"city": {_quoted(city)}, "days": 3}}}}\n</tool_call>'
        ),
    ),
    "marks in plain text": (
        byte_level(),
        "",
        lambda city: f'<tool_call>{{"arguments":{{"city":{_quoted(city)},"days":3}},"name":"weather"}}</tool_call>',
    ),
    "xml": (
        byte_level(added=(*THINK, "<tool_call>", "</tool_call>")),
        "<tool_call>\n<function=",
        lambda city: (
            f"<tool_call>\n<function=weather>\n<parameter=city>\n{city}\n</parameter>\n"
            "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"
        ),
    ),
    "llama": (
        byte_level(special=["<|python_tag|>"]),
        "",
        lambda city: f'<|python_tag|>{{"name": "weather", "parameters": {{"city": {_quoted(city)}, "days": 3}}}}',
    ),
    "mistral": (
        byte_level(special=["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"]),
        "",
        lambda city: f'[TOOL_CALLS]weather[ARGS]{{"city": {_quoted(city)}, "days": 3}}',
    ),
    "mistral's list": (
        byte_level(special=["[TOOL_CALLS]"]),
        "",
        lambda city: f'[TOOL_CALLS] [{{"name": "weather", "arguments": {{"city": {_quoted(city)}, "days": 3}}}}]',
    ),
    "gemma": (
        byte_level(special=GEMMA),
        "",
        lambda city: f'<|tool_call>call:weather{{city:<|"|>{city}<|"|>,days:3}}<tool_call|>',
    ),
    "harmony": (
        byte_level(special=HARMONY),
        "",
        lambda city: (
            "<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
            f'{{"city":{_quoted(city)},"days":3}}<|call|>'
        ),
    ),
}


def tool_use(family, choice="auto", tools=TOOLS):
    tokenizer, template, _ = FAMILIES[family]
    return ToolUse.of(format_for(template, tokenizer), tools, choice)


def calls_of(result):
    return [(call.name, json.loads(call.arguments)) for call in result.tool_calls]
