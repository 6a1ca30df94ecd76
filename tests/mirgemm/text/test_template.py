from datetime import date

import pytest
from engine_support import edit_json

from mirgemm import CheckpointError
from mirgemm.model.checkpoint import Checkpoint
from mirgemm.text import sandbox
from mirgemm.text.reply import ToolCall
from mirgemm.text.template import ChatTemplate

HELLO = [{"role": "user", "content": "hi {{ 1 + 1 }}"}]
EACH = "{% for m in messages %}BODY{% endfor %}"


def calling(arguments, count=1):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call] * count}


def render(source, conversation=HELLO, tools=None, **variables):
    return ChatTemplate({"default": source}, {"bos_token": "<s>"}).render(conversation, tools, variables)


def test_the_text_is_that_of_transformers():
    from transformers.utils.chat_template_utils import render_jinja_template

    source = """{{ bos_token }}
    {% if tools %}{{ tools | tojson }} {{ tools[0] | tojson(indent=2) }}{% endif %}
    {% for message in messages %}
        {% if not message.content %}{% break %}{% endif %}
        {% generation %}{{ message.content }}{% endgeneration %}
    {% endfor %}
    {% if add_generation_prompt and enable_thinking is false %}no thinking{% endif %}
"""
    tools, conversation = [{"z": "<é>", "a": 1}], [*HELLO, {"role": "user", "content": ""}]
    (expected,), _ = render_jinja_template(
        [conversation], tools, chat_template=source, add_generation_prompt=True, bos_token="<s>", enable_thinking=False
    )
    assert render(source, conversation, tools, enable_thinking=False) == expected
    assert "{{ 1 + 1 }}" in expected and "no thinking" in expected


def test_a_usual_role_may_be_typed_in_any_case_and_others_stay_as_they_are():
    conversation = [{"role": role, "content": ""} for role in ("User", " ASSISTANT ", "Narrator")]
    assert render("{{ messages | join(',', 'role') }}", conversation) == "user,assistant,Narrator"


def test_the_caller_can_set_the_date():
    source, empty = "{{ strftime_now('%Y-%m-%d') }}", [{"role": "user", "content": ""}]
    dated = [render(source, empty, now=now) for now in ("2025-08-05", date(2025, 8, 5), None)]
    assert dated[0] == dated[1] == "2025-08-05" != dated[2]
    with pytest.raises(ValueError, match="now must be a date"):
        render(source, now="5/8/25")


def test_content_in_parts():
    assert render("{{ messages[0].content }}", [{"role": "user", "content": [{"type": "text", "text": "a"}]}]) == "a"


@pytest.mark.parametrize(
    ("source", "conversation", "error", "message"),
    [
        ("{{ raise_exception('no system role') }}", HELLO, ValueError, "no system role"),
        ("{{ messages.__class__.__name__ }}", HELLO, ValueError, "unsafe"),
        ("{% if %}", HELLO, CheckpointError, "line 1"),
        ("{% break %}", HELLO, CheckpointError, "not valid Jinja"),
        ("{{ 'a' * 10**10 }}", HELLO, ValueError, "too large"),
        ("{{ 10 ** (10**10) }}", HELLO, ValueError, "too large"),
        ("{{ messages[0].content }}", [*HELLO, *HELLO], ValueError, "drop message 1, whose role is 'user'"),
        ("{{ messages[0].tool_calls[0] }}", [calling({}, count=2)], ValueError, "drop call 1 in the tool_calls"),
        ("", [calling("{")], ValueError, "arguments of weather"),
        ("", [], ValueError, "list of messages"),
        ("", ["hi"], ValueError, "a role"),
        ("", [{"role": "user"}], ValueError, "content"),
        ("", [{"role": "user", "content": [{"type": "image"}]}], ValueError, "text parts"),
    ],
)
def test_refusals(source, conversation, error, message):
    with pytest.raises(error, match=message):
        render(source, conversation)


def test_where_templates_are_found(talker):
    def rendered(tools=None):
        return ChatTemplate.load(Checkpoint.open(talker), {}).render([{"role": "user", "content": ""}], tools, {})

    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    edit_json(talker / "tokenizer_config.json", chat_template=named)
    (talker / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfown\r\nfile")
    assert rendered() == "own\nfile"
    (talker / "chat_template.jinja").unlink()
    assert (rendered(), rendered([{}])) == ("plain", "tools")
    (talker / "additional_chat_templates").mkdir()
    (talker / "additional_chat_templates/tool_use.jinja").write_text("folder")
    assert (rendered(), rendered([{}])) == ("plain", "folder")


@pytest.mark.parametrize(
    ("body", "message", "expected"),
    [
        ("{{ m.tool_calls[0].function.arguments | tojson }}", calling('{"a":1}'), '{"a": 1}'),
        ("{{ m.tool_calls[0].function.arguments | tojson }}", calling(""), "{}"),
        ("{{ m.tool_calls[0].function.name }}", calling({}) | {"tool_calls": [ToolCall("a", "f", "{}")]}, "f"),
        ("{{ m.content }}", calling({}), '<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>'),
        ("{{ 'tool_calls' in m }} {{ m.content }}", {"role": "assistant", "content": "a", "tool_calls": []}, "False a"),
        ("{{ m.reasoning_content }}{{ m.thinking }}", {"role": "assistant", "reasoning": "so"}, "soso"),
        ("{{ m.role }} {{ m.content }}", {"role": "developer", "content": "a"}, "system a"),
        ("{{ m.content if m.role == 'developer' }}", {"role": "developer", "content": "a"}, "a"),
        ("{{ m.content }}", {"role": "tool", "content": [{"type": "text", "text": "a"}]}, "a"),
        ("{{ m.content | tojson }}", {"role": "tool", "content": [{"text": "a", "n": 1}]}, '[{"text": "a", "n": 1}]'),
        ("{{ m.content if m.content is string }}", {"role": "tool", "content": [{"text": "a"}]}, '[{"text": "a"}]'),
        ("{{ '>' + m.content }}", {"role": "tool", "content": {"a": None}}, '>{"a": null}'),
    ],
)
def test_messages_as_clients_write_them(body, message, expected):
    assert render(EACH.replace("BODY", body), [message]) == expected


def test_tools_that_the_template_does_not_print(caplog):
    template, tools = ChatTemplate({"default": "{{ messages[0].content }}{{ tools is none }}"}, {}), [{"name": "hi"}]
    assert template.render(HELLO, [], {}).endswith("True") and not caplog.messages
    assert template.render(HELLO, tools, {}).endswith("False") and "tools" in caplog.text
    with pytest.raises(ValueError, match="no place for tools"):
        template.render(HELLO, tools, {}, needs_tools=True)


@pytest.mark.parametrize(("content", "expected"), [("m.content", "a.It is "), ("m.content | trim", "a.It is")])
def test_continuing_the_last_message(content, expected):
    conversation = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "It is "}]
    source = EACH.replace("BODY", f"{{{{ {content} }}}}.") + "{{ 'next:' if add_generation_prompt }}"
    assert render(source, conversation, continue_final_message=True) == expected


@pytest.mark.parametrize(
    "source",
    [
        "{% set all = range(99999) %}{% for a in all %}{% for b in all %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
)
def test_a_template_that_would_run_for_ever(source, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.01)
    with pytest.raises(ValueError, match="chat template.*ran for more than"):
        render(source)
