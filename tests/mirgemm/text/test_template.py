from datetime import date

import pytest
from engine_support import edit_json

from mirgemm import CheckpointError
from mirgemm.model.checkpoint import Checkpoint
from mirgemm.text.template import ChatTemplate

HELLO = [{"role": "user", "content": "hi {{ 1 + 1 }}"}]


def render(source, conversation=HELLO, tools=None, **variables):
    return ChatTemplate({"default": source}, {"bos_token": "<s>"}).render(conversation, tools, variables)


def test_the_text_is_that_of_transformers():
    from transformers.utils.chat_template_utils import render_jinja_template

    source = """{{ bos_token }}
    {% if tools %}{{ tools | tojson }} {{ tools[0] | tojson(indent=2) }}{% endif %}
    {% for message in messages %}
        {% if loop.index > 1 %}{% break %}{% endif %}
        {% generation %}{{ message.content }}{% endgeneration %}
    {% endfor %}
    {% if add_generation_prompt and enable_thinking is false %}no thinking{% endif %}
"""
    tools = [{"z": "<é>", "a": 1}]
    (expected,), _ = render_jinja_template(
        [HELLO * 2], tools, chat_template=source, add_generation_prompt=True, bos_token="<s>", enable_thinking=False
    )
    assert render(source, HELLO * 2, tools, enable_thinking=False) == expected
    assert "{{ 1 + 1 }}" in expected and "no thinking" in expected


def test_a_usual_role_may_be_typed_in_any_case_and_others_stay_as_they_are():
    conversation = [{"role": role, "content": ""} for role in ("User", " ASSISTANT ", "Narrator")]
    assert render("{{ messages | join(',', 'role') }}", conversation) == "user,assistant,Narrator"


def test_the_caller_can_set_the_date():
    source = "{{ strftime_now('%Y-%m-%d') }}"
    assert render(source, now="2025-08-05") == render(source, now=date(2025, 8, 5)) == "2025-08-05" != render(source)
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
        return ChatTemplate.load(Checkpoint.open(talker), {}).render(HELLO, tools, {})

    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    edit_json(talker / "tokenizer_config.json", chat_template=named)
    (talker / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfown\r\nfile")
    assert rendered() == "own\nfile"
    (talker / "chat_template.jinja").unlink()
    assert (rendered(), rendered([{}])) == ("plain", "tools")
