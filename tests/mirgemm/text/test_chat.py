"""The arguments of `chat` and the fields of `SamplingParams` that concern text, through a whole LLM."""

import pytest
from chat_support import TOOLS, calls_of
from engine_support import edit_json, saying, talking
from server_support import HI, MARKS, TEMPLATE

from mirgemm import LLM, SamplingParams

CALL = '<tool_call>{"name": "now"}</tool_call>'


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    model = talking(tmp_path_factory.mktemp("chat") / "model", markers=MARKS, template=TEMPLATE)
    edit_json(model / "generation_config.json", suppress_tokens=[ord("z")])
    with LLM(model, device="cpu", kv_cache_tokens=256) as llm:
        yield llm


def test_calls_are_parsed_only_on_request(llm):
    params = saying(f"<think>so</think>{CALL}</s>", MARKS)
    plain, parsed = (llm.chat(HI, params, TOOLS, tool_choice=choice)[0] for choice in (None, "auto"))
    assert (plain.text, plain.tool_calls, plain.finish_reason) == (CALL, [], "stop")
    assert (parsed.text, calls_of(parsed), parsed.finish_reason) == ("", [("now", {})], "tool_calls")
    assert (parsed.reasoning, parsed.num_reasoning_tokens) == ("so", 2)
    with pytest.raises(ValueError, match="tool_choice"):
        llm.stream(HI, params, TOOLS, tool_choice="auto")


def test_a_template_of_the_callers(llm):
    conversation = [*HI, {"role": "assistant", "content": "<think>So"}]
    options = {"chat_template": "{{ messages | join('|', 'content') }}.", "continue_final_message": True}
    (result,) = llm.chat(conversation, saying(" yes</think>Yes", MARKS), **options)
    assert (result.prompt, result.reasoning, result.text) == ("Hi|<think>So", "yes", "Yes")
    for source in "{% if %}", "tool_use", 7:
        with pytest.raises(ValueError, match="chat.template"):
            llm.chat(HI, chat_template=source)


def test_special_tokens_are_kept_on_request(llm):
    texts = [llm.generate("a", saying("a<s>b", skip_special_tokens=skip))[0].text for skip in (True, False)]
    assert texts == ["ab", "a<s>b"]


def test_the_checkpoints_suppressed_tokens_are_never_drawn(llm):
    params = SamplingParams(max_tokens=2, temperature=0, logit_bias={ord("z"): 200, ord("y"): 100})
    assert llm.generate("a", params)[0].text == "yy"
