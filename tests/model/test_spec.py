"""What is told without the weights must hold once they are there."""

import shutil

import pytest
from launch_support import launched_by, recording
from model_support import INDEX, ROOT, Session

from mirgemm.model.checkpoint import Checkpoint
from mirgemm.model.loading import Options, decoder_kernels, load_decoder, resolve

CASES = [(name, {}) for name in INDEX] + [
    ("qwen3-nvfp4-ct", {"activations": "fp4"}),
    ("qwen3moe-nvfp4-ct", {"activations": "fp4", "deterministic": True}),
    ("gptoss-mxfp4", {"activations": "fp4"}),
    ("gptoss-bf16", {"quantize": "int4"}),
    ("qwen3moe-bf16", {"quantize": "int4"}),
    ("gemma3-bf16", {"quantize": "mxfp4", "activations": "fp4"}),
    ("llama-gptq-actorder", {"activations": "fp8"}),
    ("qwen35moe-nvfp4a16-ct", {"activations": "fp8"}),
    ("gptoss-mxfp4", {"activations": "fp8", "deterministic": True}),
]
IDS = ["-".join([name, *map(str, options.values())]) for name, options in CASES]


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
    assert all(bare.schemes(m) == checkpoint.schemes(m) for matrices in checkpoint.fused_groups for m in matrices)
    assert resolve(bare, options, None).weight_bytes == pytest.approx(decoder.weight_bytes, rel=0.02)


@pytest.mark.parametrize("name", ["qwen3-nvfp4-ct", "qwen3moe-nvfp4-modelopt"])
def test_on_blackwell_a_w4a4_checkpoint_takes_the_listed_block_scaled_plans(monkeypatch, tmp_path, name):
    arch, checkpoint = "sm_100a", Checkpoint.open(ROOT / name)
    monkeypatch.setattr("mirgemm.model.loading.target_of", lambda device: arch)
    monkeypatch.setattr("mirgemm.model.layers.building.target_of", lambda device: arch)
    monkeypatch.setattr("mirgemm.model.kernels.attention.arch_of", lambda tensor: arch)
    monkeypatch.setattr("mirgemm.model.kernels.prefill.arch_of", lambda tensor: arch)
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
