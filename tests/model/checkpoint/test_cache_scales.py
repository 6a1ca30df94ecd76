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
