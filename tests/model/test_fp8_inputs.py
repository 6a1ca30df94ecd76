"""`activations="fp8"` in whole decoders and in the public modules."""

import copy
from dataclasses import replace

import pytest
import torch
from drafter_support import TARGET, write_drafter
from launch_support import recording
from model_support import INDEX, Q, Sample, Session, error
from torch.nn.functional import rms_norm, silu

from cutlass_plans import Shape, Weight, matmul, pack, precompile, quantize, quantize_input, using_bundle
from cutlass_plans.runtime import TARGETS
from mirgemm import LLM, SamplingParams
from mirgemm.model.checkpoint import Checkpoint
from mirgemm.model.layers import gemm
from mirgemm.model.loading import Options, load_weight, resolve
from mirgemm.model.modules import Linear, ProjectionPack, SwiGLU, swap_linears
from mirgemm.model.modules.trial import exercises

K = 320  # no multiple of 128
ROUNDING = 0.027  # the relative error of normal numbers in E4M3
ON_THE_CPU = ["llama-fp8-ct", "llama-gptq-actorder", "qwen2-awq", "gptoss-mxfp4", "qwen35moe-nvfp4a16-ct"]
QUANTIZED = [name for name in INDEX if not name.endswith("bf16")]


@pytest.fixture
def formats(monkeypatch):
    """Of each GEMM's weight and input."""
    seen, matmul = [], gemm.matmul

    def recorded(x, weight, **keywords):
        seen.append((weight.form.encoding.format, getattr(x, "format", "bf16")))
        return matmul(x, weight, **keywords)

    monkeypatch.setattr(gemm, "matmul", recorded)
    return seen


def weight(n, format):
    dense = torch.randn(n, K) * 0.05
    if format == "act-order":
        return replace(quantize(dense, "int4"), group_index=torch.randperm(K) // 64)
    return Weight.dense(dense) if format == "bf16" else quantize(dense, format)


def exact(x, w):
    return x.cpu().double() @ w.dequantize().double().T


def check_logits(name, device, formats):
    """The measure is how far a quantizer's own FP8 inputs move its logits. Other formats round their weights too."""
    sample, w8a8 = Sample(name), Sample("llama-fp8-ct").expected
    theirs = error(w8a8["logits_w8a8"], w8a8["logits"]) * sample.tolerance / Sample("llama-fp8-ct").tolerance
    got = error(sample.logits(device, activations="fp8", deterministic=True), sample.expected["logits"])
    assert sample.tolerance < got < (1.4 if name == "llama-fp8-ct" else 2) * theirs
    assert all((weight == "bf16") == (input == "bf16") for weight, input in formats)


@pytest.mark.parametrize("name", ON_THE_CPU)
def test_logits_stay_near(name, formats):
    check_logits(name, "cpu", formats)


@pytest.mark.gpu
@pytest.mark.parametrize("name", QUANTIZED)
def test_logits_stay_near_on_the_gpu(name, formats):
    check_logits(name, "cuda", formats)


def test_a_layer_matches_the_quantizers_own_fp8_inputs(device):
    sample = Sample("llama-fp8-ct")
    layer = Linear(load_weight(sample.path, Q), activations="fp8", deterministic=True).to(device)
    assert error(layer(sample.expected["probe_input"].to(device)), sample.expected["probe_output"]) < 0.01


@pytest.mark.parametrize("name", ["llama-gptq-actorder", "gptoss-mxfp4", "qwen35moe-nvfp4a16-ct"])
def test_with_both_options_deterministic_logits_depend_on_no_chunk_or_neighbour(device, name):
    sample = Sample(name)
    decoder, ids = sample.load(device, activations="fp8", kv_cache_dtype="fp8", deterministic=True), sample.ids
    whole, session = Session(decoder).logits((0, 0, ids)), Session(decoder, sequences=2)
    first = session.logits((0, 0, ids[::-1]), (1, 0, ids[:30]))[len(ids) :]
    alone, padded = session.logits((1, 30, ids[30:31])), session.logits(None, (1, 31, ids[31:32]))[1:]
    assert torch.equal(torch.cat([first, alone, padded, session.logits((1, 32, ids[32:]))]), whole)


@pytest.mark.parametrize(("name", "more"), [("qwen3-nvfp4-ct", 2), ("gptoss-mxfp4", 1)])
def test_few_tokens_cost_no_launch_and_many_one_for_each_input_that_no_row_kernel_writes(monkeypatch, name, more):
    def launches(tokens, **options):
        session = Session(Sample(name).load(**options))
        with recording(monkeypatch, "sm_90a") as launched:
            session.decoder.forward(session.batch((0, 0, [1] * tokens)), session.cache)
        return len(launched) / len(session.decoder.layers)

    assert launches(1, activations="fp8") == launches(1)
    assert launches(100, activations="fp8") == pytest.approx(launches(100) + more)


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_a_drafter_takes_fp8_inputs_if_it_is_quantized_and_changes_no_bit(device, formats, tmp_path, quantization):
    options = {"quantize": "nvfp4", "activations": "fp8", "kv_cache_dtype": "fp8", "deterministic": True}
    options |= {"device": device, "max_model_len": 48, "kv_cache_tokens": 64}
    config = {"method": "dflash", "model": write_drafter("dflash2", tmp_path), "quantization": quantization}
    request = list(range(3, 30)), SamplingParams(max_tokens=6, seed=1, ignore_eos=True, logprobs=1)
    llm = LLM(TARGET, speculative_config=config | {"adaptive": False}, **options)
    assert llm.generate(*request) == LLM(TARGET, **options).generate(*request) and llm.stats.drafted_tokens
    assert (("int4", "fp8") in formats) == bool(quantization)


def test_the_option_is_refused_where_it_cannot_be_met():
    with pytest.raises(ValueError, match='only BF16 weights. Add quantize="fp8"'):
        Sample("llama-bf16").load(activations="fp8")
    for arch in (arch for arch, target in TARGETS.items() if not target.has_wgmma):
        with pytest.raises(ValueError, match=f'activations is "fp8".*{arch}'):
            resolve(Checkpoint.open(Sample("llama-fp8-ct").path), Options(activations="fp8"), arch)
    with pytest.raises(ValueError, match="expected a quantized one"):
        Linear(weight(8, "bf16"), activations="fp8")
    with pytest.raises(ValueError, match="needs quantized weights"):
        swap_linears(torch.nn.Sequential(torch.nn.Linear(8, 8)), activations="fp8")


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "act-order", "fp8"])
def test_linear_rounds_many_tokens_to_fp8_and_leaves_few(device, formats, format):
    w, bias, x = weight(45, format), torch.randn(45), torch.randn(2, 20, K).to(device)
    layer = Linear(w, bias, activations="fp8").to(device)
    many, few = (error(layer(own).cpu() - bias, exact(own, w)) for own in (x, x[0, :2]))
    assert [input for _, input in formats] == ["fp8", "bf16"]
    assert 0.8 * ROUNDING < many < 1.6 * ROUNDING and few < many


def test_a_pack_quantizes_once_and_keeps_bf16_for_a_bf16_weight(device, formats, monkeypatch):
    calls, prepare_fp8 = [], gemm.prepare_fp8
    monkeypatch.setattr(gemm, "prepare_fp8", lambda *arguments: calls.append(1) or prepare_fp8(*arguments))
    weights = [weight(n, format) for n, format in ((64, "nvfp4"), (24, "bf16"), (8, "fp8"))]
    x, norm = torch.randn(33, K).bfloat16(), torch.rand(K) + 0.5
    results = ProjectionPack(weights, activations="fp8").to(device)(x.to(device), norm.to(device), 1e-5)
    assert len(calls) == 1 and formats == [("nvfp4", "fp8"), ("bf16", "bf16"), ("fp8", "fp8")]
    for got, w, tolerance in zip(results, weights, (1.6 * ROUNDING, 6e-3, 1.6 * ROUNDING), strict=True):
        assert error(got, exact(rms_norm(x.double(), [K], norm.double(), 1e-5), w)) < tolerance


@pytest.mark.parametrize("other", ["nvfp4", "fp8"])
def test_swiglu(device, other):
    gate, up, x = weight(52, "nvfp4"), weight(52, other), torch.randn(33, K).bfloat16()
    got = SwiGLU(gate, up, activations="fp8").to(device)(x.to(device))
    assert ROUNDING < error(got, silu(exact(x, gate)) * exact(x, up)) < 2.6 * ROUNDING


def test_a_state_dict_loads_only_into_a_module_with_the_same_activations(device):
    saved, other = (Linear(weight(16, "nvfp4"), activations="fp8").to(device) for _ in range(2))
    x, plain = torch.randn(20, K, device=device), Linear(weight(16, "nvfp4"))
    other.load_state_dict(saved.state_dict())
    assert torch.equal(other(x), saved(x)) and torch.equal(copy.deepcopy(saved).cpu().to(device)(x), saved(x))
    for source, target in (saved, plain), (plain, saved):
        with pytest.raises(RuntimeError, match="layout"):
            target.load_state_dict(source.state_dict())


def test_matmul_quantizes_many_tokens_itself(device):
    packed, x = pack(weight(16, "int4"), activations="fp8").to(device), torch.randn(17, K).to(device, torch.bfloat16)
    expected = matmul(quantize_input(x), packed, deterministic=True)
    assert torch.equal(matmul(x[:1], packed, deterministic=True), expected[:1])
    assert torch.equal(matmul(x, packed), matmul(quantize_input(x), packed))
    assert error(matmul(x[:16], packed), expected[:16]) > ROUNDING / 2


def test_a_bundle_of_shapes_has_the_quantizer(monkeypatch, tmp_path):
    monkeypatch.setattr("cutlass_plans.gemm.shapes.write_bundle", lambda kernels, *_: kernels)
    shape = Shape(16, K, "nvfp4", activations="fp8")
    assert shape.form == pack(weight(16, "nvfp4"), activations="fp8").form
    assert sum(name.startswith("quantize_input") for name in precompile([shape], "sm_90a", tmp_path)) == 1
    with pytest.raises(ValueError, match="sm_120a"):
        precompile([shape], "sm_120a", tmp_path)
    with pytest.raises(ValueError, match="activations"):
        Shape(16, K, "bf16", activations="fp8")


@pytest.mark.parametrize("tokens", [2, 20])
def test_a_bundle_of_shapes_has_all_that_a_plain_module_launches(tokens, monkeypatch, tmp_path):
    monkeypatch.setattr("cutlass_plans.gemm.shapes.write_bundle", lambda kernels, *_: kernels)
    held = precompile([Shape(16, K, "nvfp4", activations="fp8")], "sm_90a", tmp_path)
    module = Linear(weight(16, "nvfp4"), activations="fp8")
    with recording(monkeypatch, "sm_90a") as launched:
        module(torch.randn(tokens, K))
    assert launched and {kernel.name for kernels in launched for kernel in kernels} <= set(held)
    assert not list(exercises(module._projection, False, "sm_90a"))


@pytest.mark.gpu
def test_a_module_runs_from_a_bundle_of_shapes(tmp_path):
    width = 448  # which no other test has, since a kernel that is in memory is not looked for again
    precompile([Shape(16, width, "nvfp4", activations="fp8")], "sm_90a", tmp_path)
    module, x = Linear(quantize(torch.randn(16, width), "nvfp4"), activations="fp8"), torch.randn(20, width)
    expected = module(x)
    with using_bundle(tmp_path):
        assert error(module.cuda()(x.cuda()), expected) < 1e-3


def test_swapped_layers_take_fp8_if_they_could_be_quantized(formats):
    model = torch.nn.Sequential(torch.nn.Linear(64, 50), torch.nn.Linear(50, 8))
    swap_linears(model, "int4", activations="fp8")(torch.randn(20, 64))
    assert formats == [("int4", "fp8"), ("bf16", "bf16")]
