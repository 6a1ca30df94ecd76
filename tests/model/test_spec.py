"""What is told without the weights must hold once they are there."""

import shutil
from contextlib import contextmanager

import pytest
import torch
from model_support import INDEX, ROOT, Session
from triton_interpreter import interpreted

from cutlass_plans.gemm.multiply import gemm_kernels
from cutlass_plans.runtime import TritonFunction
from mirgemm.model.checkpoint import Checkpoint
from mirgemm.model.layers import gemm
from mirgemm.model.loading import Options, decoder_kernels, load_decoder, resolve

CASES = [(name, {}) for name in INDEX] + [
    ("qwen3-nvfp4-ct", {"activations": "fp4"}),
    ("qwen3moe-nvfp4-ct", {"activations": "fp4", "deterministic": True}),
    ("gptoss-mxfp4", {"activations": "fp4"}),
    ("gptoss-bf16", {"quantize": "int4"}),
    ("qwen3moe-bf16", {"quantize": "int4"}),
    ("gemma3-bf16", {"quantize": "mxfp4", "activations": "fp4"}),
]
IDS = ["-".join([name, *map(str, options.values())]) for name, options in CASES]


@contextmanager
def recording(monkeypatch, arch):
    """Takes the GPU's path through the layers, but only notes the binaries that it would launch."""
    launched = []

    def multiply(x, weight, *, residual, out_dtype, deterministic, **_):
        launched.append(gemm_kernels(weight.form, arch, deterministic))
        tokens = len(getattr(x, "codes", x))
        return torch.empty(tokens, weight.form.out_features, dtype=out_dtype) if residual is None else residual

    with interpreted(), monkeypatch.context() as patch:
        patch.setattr(TritonFunction, "_run", lambda function, *_: launched.append([function.kernel(arch)]))
        patch.setattr(gemm, "matmul", multiply)
        yield launched


def launched_by(decoder, monkeypatch, arch):
    session = Session(decoder)
    with recording(monkeypatch, arch) as launched:
        for chunks in ([(0, 0, [1] * 70)], [(0, 0, [1] * 20)], [(0, 9, [1]), None], [(0, 9, [1])] * 300):
            hidden = decoder.forward(session.batch(*chunks), session.cache)
        decoder.logits(hidden)
        decoder.logits(hidden, torch.zeros(1, dtype=torch.int32))
    return {kernel for kernels in launched for kernel in kernels}


def configs_alone(name, folder):
    return Checkpoint.open(
        shutil.copytree(ROOT / name, folder / name, ignore=lambda *_: ["model.safetensors"]), None, False
    )


@pytest.mark.parametrize(("name", "options"), CASES, ids=IDS)
def test_the_configs_alone_tell_every_binary_the_formats_and_the_memory(monkeypatch, tmp_path, name, options):
    checkpoint, bare, options = Checkpoint.open(ROOT / name), configs_alone(name, tmp_path), Options(**options)
    decoder = load_decoder(checkpoint, options, "cpu")
    listed = set(decoder_kernels(checkpoint, options, "sm_90a"))
    assert launched_by(decoder, monkeypatch, "sm_90a") <= listed <= set(decoder_kernels(bare, options, "sm_90a"))
    assert all(bare.schemes(m) == checkpoint.schemes(m) for matrices in checkpoint.products for m in matrices)
    assert resolve(bare, options, None).weight_bytes == pytest.approx(decoder.weight_bytes, rel=0.02)


@pytest.mark.parametrize("name", ["qwen3-nvfp4-ct", "qwen3moe-nvfp4-modelopt"])
def test_on_blackwell_a_w4a4_checkpoint_takes_the_listed_block_scaled_plans(monkeypatch, tmp_path, name):
    arch, checkpoint = "sm_100a", Checkpoint.open(ROOT / name)
    monkeypatch.setattr("mirgemm.model.loading.target_of", lambda device: arch)
    monkeypatch.setattr("mirgemm.model.layers.building.target_of", lambda device: arch)
    monkeypatch.setattr("mirgemm.model.kernels.attention.arch_of", lambda tensor: arch)
    monkeypatch.setattr("cutlass_plans.weights.repacking._rows", None)  # nothing is packed for Hopper first
    decoder, spec = load_decoder(checkpoint, Options(), "cpu"), resolve(checkpoint, Options(), arch)
    launched = launched_by(decoder, monkeypatch, arch)
    assert any(kernel.name.startswith("cutlass_nvfp4") for kernel in launched) and launched <= set(spec.kernels)
    assert spec.weight_bytes == pytest.approx(decoder.weight_bytes, rel=0.01)
    assert launched <= set(decoder_kernels(configs_alone(name, tmp_path), Options(), arch))


def test_a_dense_layer_is_eight_launches(monkeypatch):
    session = Session(load_decoder(Checkpoint.open(ROOT / "qwen3-nvfp4-ct"), Options(), "cpu"))
    with recording(monkeypatch, "sm_90a") as launched:
        session.decoder.forward(session.batch((0, 0, [1, 2])), session.cache)
    assert len(launched) == 1 + 8 * len(session.decoder.layers)
