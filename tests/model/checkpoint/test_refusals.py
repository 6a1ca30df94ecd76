"""A checkpoint that cannot give the right answer is refused while loading, by the name of the cause."""

import json
import re

import pytest
import torch
from model_support import LAYER, ROOT, Q, Sample
from safetensors import safe_open

from mirgemm.model.checkpoint import Checkpoint, CheckpointError

EXPERTS = LAYER + "mlp.experts."


def assert_refused(sample, naming):
    with pytest.raises(CheckpointError, match=re.escape(naming)):
        sample.load()


def required_tensors():
    for name, module in (
        ("qwen2-awq", Q),
        ("llama-gptq-actorder", Q),
        ("qwen3-w4a16-asym-ct", Q),
        ("llama-nvfp4a16-ct", Q),
        ("llama-nvfp4-modelopt", Q),
        ("llama-mxfp4-ct", Q),
        ("llama-fp8-ct", Q),
        ("gptoss-mxfp4", EXPERTS + "gate_up"),
        ("gptoss-bf16", EXPERTS + "down"),
        ("qwen3moe-bf16", EXPERTS + "3.up"),
        ("qwen3-bf16", LAYER + "self_attn.k_norm"),
        ("qwen2-bf16", "lm_head"),
    ):
        with safe_open(ROOT / name / "model.safetensors", "pt") as file:
            keys = file.keys()
        yield from ((name, k) for k in keys if k.startswith(module) and not k.endswith(("weight_shape", "input_scale")))


@pytest.mark.parametrize(("name", "tensor"), list(required_tensors()))
def test_a_tensor_is_of_the_wrong_shape_or_missing(tmp_path, name, tensor):
    sample = Sample(name, tmp_path)
    with sample.tensors() as t:
        t[tensor] = torch.stack([t[tensor]] * 2)
    assert_refused(sample, tensor)
    with sample.tensors() as t:
        del t[tensor]
    assert_refused(sample, tensor)


@pytest.mark.parametrize(
    ("name", "tensor", "value"),
    [
        ("llama-nvfp4-modelopt", Q + ".weight_scale", 0x7F),
        ("llama-nvfp4a16-ct", Q + ".weight_scale", 0xFF),
        ("llama-nvfp4-modelopt", Q + ".weight_scale_2", torch.inf),
        ("llama-nvfp4-modelopt", Q + ".weight_scale_2", 0),
        ("llama-nvfp4a16-ct", Q + ".weight_global_scale", 0),
        ("llama-nvfp4a16-ct", Q + ".weight_global_scale", torch.inf),
        ("llama-mxfp4-ct", Q + ".weight_scale", 255),
        ("gptoss-mxfp4", EXPERTS + "down_proj_scales", 255),
        ("gptoss-mxfp4", EXPERTS + "down_proj_bias", torch.nan),
        ("llama-w4a16-ct", Q + ".weight_scale", -torch.inf),
        ("llama-w4a16-ct", Q + ".weight_shape", 8),
        ("qwen2-awq", Q + ".scales", torch.nan),
        ("llama-gptq-actorder", Q + ".g_idx", 99),
        ("llama-fp8-ct", Q + ".weight", 0x7F),
        ("llama-bf16", Q + ".weight", torch.nan),
        ("llama-bf16", "model.norm.weight", torch.inf),
    ],
)
def test_one_value_is_invalid(tmp_path, device, name, tensor, value):
    sample = Sample(name, tmp_path)
    with sample.tensors() as t:
        (t[tensor].view(torch.uint8) if t[tensor].itemsize == 1 else t[tensor]).view(-1)[-1] = value
    with pytest.raises(CheckpointError, match=tensor):
        sample.load(device)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("llama-nvfp4-modelopt", Q + ".pre_quant_scale"),
        ("llama-w4a16-ct", Q + ".lora_A.weight"),
        ("llama-bf16", Q + ".weight_scale"),
        ("llama-gptq", Q + ".bias"),
        ("gptoss-mxfp4", EXPERTS + "down_proj_zeros"),
    ],
)
def test_an_unknown_tensor_is_never_skipped(tmp_path, name, tensor):
    sample = Sample(name, tmp_path)
    with sample.tensors() as t:
        t[tensor] = torch.ones(256)
    assert_refused(sample, tensor)


@pytest.mark.parametrize(
    ("name", "path", "value", "naming"),
    [
        ("llama-bf16", "model_type", "mamba", "mamba"),
        ("llama-bf16", "intermediate_size", 200, "mlp.gate_proj"),
        ("llama-bf16", "rope_scaling.rope_type", "spiral", "spiral"),
        ("llama-bf16", "quantization_config", {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ("gemma3-bf16", "attn_logit_softcapping", 50.0, "attn_logit_softcapping"),
        ("llama-w4a16-ct", "quantization_config", None, "quantization_config"),
        ("llama-gptq", "quantization_config.bits", 3, "bits"),
        ("llama-gptq", "quantization_config.dynamic", {".*q_proj": {"bits": 8}}, "bits"),
        ("llama-gptq", "quantization_config.checkpoint_format", "marlin", "marlin"),
        ("qwen2-awq", "quantization_config.version", "gemv", "gemv"),
        ("llama-nvfp4-modelopt", "quantization_config.quant_algo", "W4A8_AWQ", "W4A8_AWQ"),
        ("llama-w4a16-ct", "quantization_config.config_groups.group_0.weights.num_bits", 8, "num_bits"),
        ("llama-fp8-ct", "quantization_config.config_groups.group_0.weights.strategy", "block", "block_structure"),
        ("llama-fp8-ct", "quantization_config", {"quant_method": "fp8", "weight_block_size": [64, 64]}, "block_size"),
        ("llama-fp8-ct", "quantization_config", {"quant_method": "fp8", "fmt": "e5m2"}, "fmt"),
        ("llama-gptq", "quantization_config", {"quant_method": "auto-round", "bits": 2}, "bits"),
        ("llama-gptq", "quantization_config", {"quant_method": "auto-round", "data_type": "mx_fp"}, "data_type"),
        ("llama-gptq", "quantization_config", {"quant_method": "auto-round", "packing_format": "mlx"}, "mlx"),
        ("llama-w4a16-ct", "quantization_config.sparsity_config.format", "sparse-24-bitmask", "sparse"),
        (
            "llama-w4a16-ct",
            "quantization_config.transform_config.config_groups",
            {"v": {"apply": [{"location": "input"}]}},
            "transform",
        ),
    ],
)
def test_the_config_asks_for_what_cannot_be_done(tmp_path, name, path, value, naming):
    sample, (*sections, key) = Sample(name, tmp_path), path.split(".")
    with sample.json() as config:
        for section in sections:
            config = config[section]
        config[key] = value
    assert_refused(sample, naming)


def test_gptq_v2_that_calls_itself_v1(tmp_path):
    sample = Sample("llama-gptq", tmp_path)
    with sample.tensors() as t:
        t[Q + ".qzeros"].view(torch.uint8).fill_(0x88)
    assert_refused(sample, "gptq_v2")


@pytest.mark.parametrize(
    ("file", "change", "naming"),
    [
        ("model.safetensors", lambda data: data[:-1000], "model.safetensors is cut short"),
        ("model.safetensors", lambda data: data[:100], "model.safetensors is cut short"),
        ("model.safetensors", lambda data: b"", "model.safetensors is cut short"),
        ("model.safetensors", lambda data: b"version https://git-lfs", "git lfs pull"),
        ("model.safetensors", lambda data: data.replace(b"[256]", b"[255]", 1), "bytes"),
        ("model.safetensors", lambda data: data.replace(b"[256]", b"[-25]", 1), "entry"),
        ("model.safetensors", None, "save the model as safetensors"),
        ("config.json", None, "no config.json"),
        ("config.json", lambda data: data[:-9], "config.json is not valid JSON"),
        ("config.json", lambda data: b"[" * 200_000, "config.json is not valid JSON"),
        ("config.json", lambda data: b"[]", "expected a JSON object"),
    ],
)
def test_a_file_is_damaged_or_missing(tmp_path, file, change, naming):
    sample = Sample("llama-bf16", tmp_path)
    path = sample.path / file
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    assert_refused(sample, naming)


def test_an_index_cannot_name_files_outside_its_folder(tmp_path):
    sample = Sample("llama-bf16", tmp_path)
    (sample.path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../a.safetensors"}}))
    assert_refused(sample, "inside the checkpoint's folder")


def test_a_path_that_is_no_folder(tmp_path):
    for model, message in ((tmp_path / "none", "no folder"), ("./none", "no folder"), (__file__, "is a file")):
        with pytest.raises(CheckpointError, match=message):
            Checkpoint.open(model)
