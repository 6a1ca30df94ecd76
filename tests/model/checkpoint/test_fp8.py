"""Each spelling of FP8 gives the logits of its dequantized weights, and keeps their width."""

import pytest
import torch
from model_support import LAYER, Q, Sample, error

from mirgemm.model.checkpoint import Checkpoint, CheckpointError
from mirgemm.model.loading import Options, load_weight, resolve

BLOCK = (128, 128)
BY_BLOCK = {"quant_method": "fp8", "weight_block_size": BLOCK}


def compressed_tensors(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"all": group}, "ignore": ["lm_head"]}


# The config, a block (None for the tensor), the name of the scales, and how they are stored.
SPELLINGS = {
    "by block": (BY_BLOCK, BLOCK, "weight_scale_inv", lambda scales: scales),
    "E8M0": (BY_BLOCK, BLOCK, "weight_scale_inv", lambda scales: scales.to(torch.float8_e8m0fnu)),
    "by tensor": ({"quant_method": "fp8"}, None, "weight_scale_inv", torch.squeeze),
    "AutoFP8": ({"quant_method": "FP8", "activation_scheme": "static"}, None, "weight_scale", torch.squeeze),
    "compressed-tensors": (
        compressed_tensors(strategy="block", block_structure=BLOCK), BLOCK, "weight_scale", torch.Tensor.bfloat16,
    ),
    "groups": (compressed_tensors(strategy="group", group_size=128), (1, 128), "weight_scale", torch.Tensor.half),
    "Model Optimizer": (
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, BLOCK, "weight_scale", lambda s: s[:, None, :, None],
    ),
}  # fmt: skip


def in_fp8(dense, block, store=lambda scales: scales):
    """Codes, stored scales and what the two stand for. The scales differ widely, so that a misplaced one shows."""
    (n, k), (height, width) = dense.shape, block or dense.shape
    grid = (-(-n // height), -(-k // width))
    stored = store(dense.abs().max().float() / 224 * 8 ** torch.rand(grid))
    each = stored.float().view(grid).repeat_interleave(height, 0).repeat_interleave(width, 1)[:n, :k]
    codes = (dense / each).to(torch.float8_e4m3fn)
    return codes, stored, codes.float() * each


def assert_same_logits(sample, config, stored, device):
    want = sample.logits(device)
    with sample.tensors() as t, sample.json() as written:
        t.update(stored)
        written["quantization_config"] = config
    assert error(sample.logits(device), want) < sample.tolerance


@pytest.mark.parametrize(
    ("name", "spelling"), [*(("llama-bf16", spelling) for spelling in SPELLINGS), ("qwen3moe-bf16", "by block")]
)
def test_linear_layers(tmp_path, device, name, spelling):
    sample, stored, (config, block, scale, store) = Sample(name, tmp_path), {}, SPELLINGS[spelling]
    plain_bytes = sample.load().weight_bytes
    with sample.tensors() as t:
        for key in [key for key in t if key.endswith("_proj.weight")]:
            stored[key], stored[key.replace("weight", scale)], t[key] = in_fp8(t[key], block, store)
        dense = t[Q + ".weight"]
    assert_same_logits(sample, config, stored, device)
    assert torch.equal(load_weight(sample.path, Q).dequantize(), dense)

    decoder, saved = sample.load(), sum(tensor.numel() for key, tensor in stored.items() if key.endswith("weight"))
    assert decoder.formats == ("fp8_block" if block else "fp8") and decoder.weight_bytes < plain_bytes - 0.85 * saved
    (sample.path / "model.safetensors").unlink()
    spec = resolve(Checkpoint.open(sample.path, weights=False), Options(), None)
    assert spec.formats == decoder.formats and spec.weight_bytes == decoder.weight_bytes


@pytest.mark.parametrize(("block", "transposed"), [(BLOCK, False), (BLOCK, True), (None, False)])
def test_stacked_experts(tmp_path, device, block, transposed):
    sample, stored = Sample("qwen3moe-bf16", tmp_path), {}
    with sample.tensors() as t:
        for module in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
            for name in ("gate_up", "down"):
                experts = [[t.pop(f"{module}.{e}.{x}_proj.weight") for x in name.split("_")] for e in range(4)]
                parts = map(torch.stack, zip(*(in_fp8(torch.cat(expert), block) for expert in experts), strict=True))
                stem = f"{module}.{name}_proj"
                stored[stem], stored[f"{stem}_scale_inv"], t[stem] = (part.mT if transposed else part for part in parts)
    assert_same_logits(sample, BY_BLOCK if block else {"quant_method": "fp8"}, stored, device)
    assert load_weight(sample.path, LAYER + "mlp.experts.3.up_proj").format == ("fp8_block" if block else "fp8")


@pytest.mark.parametrize(
    "scales", [torch.zeros(()), torch.ones(2, 3), torch.full((2, 2), torch.nan)], ids=["zero", "misshapen", "NaN"]
)
def test_wrong_scales_are_refused_by_name(tmp_path, scales):
    sample = Sample("llama-bf16", tmp_path)
    with sample.tensors() as t, sample.json() as config:
        t[Q + ".weight"], t[Q + ".weight_scale_inv"] = in_fp8(t[Q + ".weight"], BLOCK)[0], scales
        config["quantization_config"] = BY_BLOCK
    with pytest.raises(CheckpointError, match=Q + ".weight_scale_inv"):
        sample.load()
