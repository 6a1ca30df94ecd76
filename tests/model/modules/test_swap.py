import pytest
import torch
import transformers
from model_support import Sample, error

from mirgemm.model.modules import Linear, swap_linears

IDS = torch.arange(3, 23)[None]
MODELS = {
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=64, n_embd=64, n_layer=1, n_head=2)
    ),
    "t5": lambda: transformers.T5EncoderModel(
        transformers.T5Config(vocab_size=64, d_model=64, d_ff=64, num_layers=1, num_heads=2)
    ),
}


def test_a_swapped_model_gives_its_logits_and_generates(device):
    sample = Sample("llama-bf16")
    model = swap_linears(transformers.AutoModelForCausalLM.from_pretrained(sample.path)).to(device)
    assert [name for name, module in model.named_modules() if type(module) is torch.nn.Linear] == ["lm_head"]
    ids = torch.tensor([sample.ids], device=device)
    assert error(model(ids).logits[0], sample.expected["logits"]) < sample.tolerance
    assert model.generate(ids, max_new_tokens=2, min_new_tokens=2, do_sample=False).shape == (1, len(sample.ids) + 2)


@pytest.mark.parametrize("name", MODELS)
def test_transposed_weights_and_models_that_look_at_their_weights(name):
    model = MODELS[name]().eval()
    want = model(IDS)[0]
    assert 1e-4 < error(swap_linears(model, "nvfp4")(IDS)[0], want) < 0.25


def test_shared_ignored_and_awkward_layers():
    shared = torch.nn.Linear(64, 64)
    model = torch.nn.ModuleDict({"a": shared, "b": shared, "odd": torch.nn.Linear(50, 8), "c": torch.nn.Linear(64, 8)})
    swap_linears(model, "int4", ignore=["c"])
    assert model["a"] is model["b"] and "int4" in repr(model["a"])
    assert isinstance(model["odd"], Linear) and "bf16" in repr(model["odd"])
    assert type(model["c"]) is torch.nn.Linear
    with pytest.raises(ValueError, match="quantize"):
        swap_linears(model, "int3")


def test_a_bias_can_be_read_and_stacked_experts_are_named(caplog):
    model = torch.nn.ModuleDict({"a": torch.nn.Linear(64, 9), "b": torch.nn.Linear(64, 8, bias=False)})
    model["experts"], bias = torch.nn.ParameterDict({"down_proj": torch.zeros(4, 64, 64)}), model["a"].bias
    swap_linears(model, "nvfp4")
    assert torch.equal(model["a"].bias, bias) and model["b"].bias is None
    assert "experts.down_proj" in caplog.text
