import json
import re

import pytest
import torch
from model_support import INDEX, ROOT, Q, Sample

from cutlass_plans.runtime.bundle import add_to_bundle
from cutlass_plans.runtime.kernel import Binary
from mirgemm.binaries import all_kernels
from mirgemm.cli import main
from mirgemm.model.checkpoint import Checkpoint
from mirgemm.model.loading import Options, load_weight


@pytest.fixture
def check(capsys):
    def run(*arguments, status=0):
        assert main(["check", *map(str, arguments)]) == status
        return capsys.readouterr()[status]

    return run


@pytest.mark.parametrize("name", INDEX)
def test_every_checkpoint_loads(check, name):
    assert "It loads" in check(ROOT / name)


def test_each_layers_format_its_plans_and_the_memory(check, tmp_path):
    sample = Sample("llama-mxfp4-ct", tmp_path)
    dense = load_weight(sample.path, Q).dequantize()
    with sample.tensors() as t:
        del t[Q + ".weight_packed"], t[Q + ".weight_scale"]
        t[Q + ".weight"] = dense
    report = check(sample.path)
    assert re.search(r"q_proj +0 +256x256 +bf16 +\w*mma", report) and re.search(r"q_proj +1 +256x256 +mxfp4", report)
    assert re.search(r"down_proj +0-1 ", report) and "1.00 KiB a token" in report
    assert float(re.search(r"weights +([\d.]+) KiB", report)[1]) == pytest.approx(
        sample.load().weight_bytes / 1024, 0.01
    )


def test_values_are_read_if_they_are_there(check, tmp_path):
    sample = Sample("llama-w4a16-ct", tmp_path)
    with sample.tensors() as t:
        t[Q + ".weight_scale"][0, 0] = torch.nan
    assert Q + ".weight_scale" in check(sample.path, status=1)
    assert "not their values" in check(sample.path, "--quick")
    (sample.path / "model.safetensors").unlink()
    assert "by its configs" in check(sample.path)


def test_the_header_of_a_cache_scale_is_checked_if_it_will_be_used(check, tmp_path):
    sample, name = Sample("llama-fp8-ct", tmp_path), "model.layers.1.self_attn.k_scale"
    with sample.tensors() as t:
        t[name] = torch.ones(5)
    assert "should load" in check(sample.path, "--quick")
    assert name in check(sample.path, "--quick", "--kv-cache-dtype", "fp8", status=1)


def test_with_the_fp8_options_a_token_takes_half_and_a_formats_gemms_are_one_kind(check):
    report = check(ROOT / "llama-mxfp4-ct", "--activations", "fp8", "--kv-cache-dtype", "fp8")
    assert "0.50 KiB a token" in report and re.findall(r"gemm_mxfp4\w*", report) == ["gemm_mxfp4_for_fp8"]


def test_whether_it_fits_and_with_how_much_context(check, tmp_path):
    config = {"model_type": "llama", "num_key_value_heads": 8, "max_position_embeddings": 131072}  # 11 GiB in BF16
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "fits an H100 of 80 GB, with its whole context of 131,072 tokens" in check(tmp_path)
    sizes = ["24"], [" 24 GB"], ["24576MiB"], ["24", "--quantize", "fp8"]
    found = [re.search(r"24.00 GiB, with a context of ([\d,]+)", check(tmp_path, "--gpu-memory", *s)) for s in sizes]
    contexts = [int(each[1].replace(",", "")) for each in found]
    assert 0 < contexts[0] == contexts[1] == contexts[2] < contexts[3] < 24 * 2**30 / (128 << 10)
    for size in (8, 13):
        assert "needs more than --gpu-memory" in check(tmp_path, "--gpu-memory", size, status=1)
    (tmp_path / "config.json").write_text(json.dumps(config | {"intermediate_size": 110080}))
    assert "does not fit an H100 of 80 GB: the weights alone" in check(tmp_path)
    with pytest.raises(SystemExit):
        check(tmp_path, "--gpu-memory", "much")


def test_a_bundle_is_checked_for_its_own_target(check, tmp_path):
    model = ROOT / "qwen3-nvfp4-ct"
    assert "mirgemm precompile" in check(model, "--plans", tmp_path, status=1)
    first, *others = all_kernels(Checkpoint.open(model), Options(), "sm_120a")
    binary = Binary(b"never launched", "entry", 32, 0, 0, 0)
    add_to_bundle(tmp_path, dict.fromkeys(others, binary))
    assert first.name in check(model, "--plans", tmp_path, status=1)
    add_to_bundle(tmp_path, {first: binary})
    assert re.search("cutlass_nvfp4.*has them all", check(model, "--plans", tmp_path), re.DOTALL)
    assert "sm_90a" in check(model, "--plans", tmp_path, "--arch", "sm_90a", status=1)
