import pytest
import torch
from model_support import LAYER, Sample, error

from mirgemm.model.checkpoint import CheckpointError

ATTENTION = LAYER + "self_attn."
SPELLINGS = {
    "compressed-tensors": ({"k_scale": [0.5], "v_scale": [0.25]}, [[0.5, 0.25]] * 2),
    "by head": ({"k_scale": [[[0.5]], [[2.0]]], "v_scale": [[[0.25]], [[3.0]]]}, [[0.5, 0.25], [2, 3]]),
    "Model Optimizer": ({"k_proj.k_scale": 0.5, "v_proj.v_scale": 0.25}, [[0.5, 0.25]] * 2),
    "outputs": ({"k_proj.output_scale": 0.5, "v_proj.output_scale": 0.25}, [[0.5, 0.25]] * 2),
    "one for both": ({"kv_scale": 0.5}, [[0.5, 0.5]] * 2),
}


def with_scales(tmp_path, scales):
    sample = Sample("llama-nvfp4-modelopt", tmp_path)
    with sample.tensors() as tensors:
        tensors.update({ATTENTION + name: torch.tensor(value) for name, value in scales.items()})
    return sample


@pytest.mark.parametrize(("scales", "expected"), SPELLINGS.values(), ids=SPELLINGS)
def test_each_spelling_is_read(tmp_path, scales, expected):
    decoder = with_scales(tmp_path, scales).load(kv_cache_dtype="fp8_e4m3")
    assert decoder.layers[0].attention.heads.kv_scales.tolist() == expected


def test_scales_divide_out(tmp_path):
    sample = with_scales(tmp_path, {"k_scale": 0.07, "v_scale": 0.03})
    assert 0 < error(sample.logits(kv_cache_dtype="fp8"), sample.logits()) < 0.1


@pytest.mark.parametrize(("scale", "fault"), [(0.0, "must be positive"), (torch.nan, "NaN"), ([1.0] * 5, "call for")])
def test_a_bad_scale_is_refused_only_where_it_is_used(tmp_path, scale, fault):
    sample = with_scales(tmp_path, {"v_scale": scale})
    sample.load()
    with pytest.raises(CheckpointError, match=f"self_attn.v_scale .*{fault}"):
        sample.load(kv_cache_dtype="fp8")


@pytest.mark.parametrize(
    ("algorithm", "more", "expected"), [("FP8", {}, 0.5), ("NVFP4", {}, 1), ("FP8", {"k_proj.k_bias": [1.0]}, 1)]
)
def test_the_scales_of_another_kind_of_cache_are_not_used(tmp_path, algorithm, more, expected):
    sample = with_scales(tmp_path, {"k_proj.k_scale": 0.5} | more)
    with sample.json("hf_quant_config.json") as config:
        config["quantization"]["kv_cache_quant_algo"] = algorithm
    assert sample.load(kv_cache_dtype="fp8").layers[0].attention.heads.kv_scales[0, 0] == expected


@pytest.mark.parametrize("factor", [1e-4, 1e4])
def test_normed_keys_get_a_scale_from_the_weight_of_their_norm(tmp_path, factor):
    sample = Sample("qwen3-nvfp4-ct", tmp_path)
    with sample.tensors() as tensors:
        tensors[ATTENTION + "k_norm.weight"] *= factor
        tensors[ATTENTION + "q_norm.weight"] /= factor
    assert error(sample.logits(kv_cache_dtype="fp8"), sample.logits()) < 0.1


def test_the_callers_default_dtype_changes_no_scale():
    def scales():
        return Sample("gemma4-bf16").load(kv_cache_dtype="fp8").layers[0].attention.heads.kv_scales

    expected = scales()
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert torch.equal(scales(), expected)
    finally:
        torch.set_default_dtype(torch.float32)
