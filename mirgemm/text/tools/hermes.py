"""Hermes, Qwen2.5 and Qwen3: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`."""

from mirgemm.text.tools.format import ToolFormat, json_call

HERMES = ToolFormat(
    signs=("<tool_call>",),
    opener="<tool_call>",
    closer="</tool_call>",
    parse=lambda body, schemas: [json_call(body)],
    layout='<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>',
    separator="\n",
)
