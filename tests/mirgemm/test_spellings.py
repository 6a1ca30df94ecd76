"""Programs written for vLLM, with only the import changed."""

import pytest

from mirgemm import LLM, SamplingParams

SHORT = SamplingParams(max_tokens=3, temperature=0)


def test_the_basic_example(talker, capsys):
    prompts = ["Hello, my name is", "The capital of France is"]
    sampling_params = SamplingParams(temperature=0.8, top_p=0.95)
    llm = LLM(model=str(talker), max_model_len=48)
    for output in llm.generate(prompts, sampling_params):
        print(f"Prompt: {output.prompt!r}, output: {output.outputs[0].text!r}")
    assert "Prompt: 'The capital of France is', output: " in capsys.readouterr().out


def test_the_chat_example(talker, capsys):
    llm = LLM(model=str(talker), max_model_len=96, dtype="auto", tensor_parallel_size=1, trust_remote_code=True)
    sampling_params = llm.get_default_sampling_params()
    conversation = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "Hello!"},
        {"role": "user", "content": "A poem?"},
    ]
    (output,) = llm.chat(conversation, sampling_params, use_tqdm=False)
    assert output.prompt.endswith("user: A poem?\nassistant:") and "Generating" not in capsys.readouterr().err
    outputs = llm.chat(messages=[conversation] * 3, sampling_params=sampling_params, use_tqdm=True)
    assert [len(each.outputs) for each in outputs] == [1] * 3 and "3/3" in capsys.readouterr().err


def test_prompts_as_dicts(llm):
    results = llm.generate([{"prompt_token_ids": [1, 97]}, {"prompt": "a"}], sampling_params=SHORT, lora_request=None)
    assert results == llm.generate({"prompt": "a"}, SHORT) * 2
    for call, name in (
        (lambda: llm.generate({"prompt": "a", "multi_modal_data": {}}), "multi_modal_data"),
        (lambda: llm.generate("a", lora_request="adapter"), "lora_request"),
        (lambda: llm.generate("a", params=SHORT, sampling_params=SHORT), "sampling_params"),
    ):
        with pytest.raises((ValueError, TypeError), match=name):
            call()


@pytest.mark.parametrize(
    "option",
    [
        {"tensor_parallel_size": 2},
        {"dtype": "float16"},
        {"enable_lora": True},
        {"quantization": "awq"},
        {"sead": 1},
        {"kv_cache_dtype": "fp8_e5m2"},
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(talker, option):
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        LLM(talker, **option)


@pytest.mark.parametrize(
    ("name", "quantization", "formats"),
    [("llama-bf16", "mxfp4", "mxfp4"), ("llama-gptq", "gptq_marlin", "int4"), ("gptoss-mxfp4", "mxfp4", "mxfp4")],
)
def test_quantization_names_a_format_or_the_checkpoints_own(checkpoints, name, quantization, formats):
    assert formats in LLM(checkpoints / name, device="cpu", kv_cache_tokens=16, quantization=quantization).formats
