import json

import pytest
import torch
from compressed_tensors import QuantizationConfig
from filelock import FileLock
from model_support import ROOT, Sample
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

from mirgemm.cli import main
from mirgemm.model import export
from mirgemm.model.checkpoint import Checkpoint
from mirgemm.model.loading import Options, load_decoder, load_weight


def quantize(model, out, *flags, format="nvfp4"):
    return main(["quantize", str(model), "--format", format, "--out", str(out), "--device", "cpu", *flags])


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4", "fp8"])
def test_compressed_tensors_reads_back_the_same_weights(tmp_path, format):
    assert quantize(ROOT / "llama-bf16", tmp_path, format=format) == 0
    QuantizationConfig.model_validate(json.loads((tmp_path / "config.json").read_text())["quantization_config"])
    unpacking = CompressedTensorsConfig(run_compressed=False)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=unpacking)
    layers = {name: module for name, module in model.named_modules() if name.endswith("_proj")}
    assert len(layers) == 14
    for name, module in layers.items():
        ours = load_weight(tmp_path, name)
        assert ours.format == format
        assert torch.equal(module.weight, ours.dequantize().to(module.weight.dtype)), name


@pytest.mark.parametrize("name", ["qwen2-bf16", "gemma4-bf16", "gptoss-bf16", "qwen3moe-bf16"])
def test_shards_give_what_quantizing_while_loading_does(tmp_path, monkeypatch, name):
    monkeypatch.setattr(export, "SHARD_BYTES", 100_000)
    sample, out = Sample(name, tmp_path), tmp_path / "deep" / "out"
    (sample.path / "tokenizer.json").write_text("{}")
    want = sample.logits(quantize="nvfp4")
    assert quantize(sample.path, out) == 0
    assert len(list(out.glob("*.safetensors"))) > 1 and (out / "tokenizer.json").read_text() == "{}"
    sample.path = out
    assert torch.equal(sample.logits(), want)


def test_ignored_layers_stay_in_bf16_and_the_config_says_so(tmp_path, capsys, caplog):
    source, out = ROOT / "gptoss-bf16", tmp_path / "out"
    assert (
        quantize(source, out, "--ignore", "k_proj", r"re:.*layers\.0\.mlp.*down", "--ignore", "layers.1.mlp", "typo")
        == 0
    )
    assert "'typo'" in caplog.text and "k_proj" not in caplog.text
    formats = {"0.self_attn.q_proj": "nvfp4", "0.self_attn.k_proj": "bf16", "0.mlp.experts.*.up_proj": "nvfp4"}
    formats |= {"0.mlp.experts.*.down_proj": "bf16", "1.mlp.experts.*.up_proj": "bf16"}
    down = "model.layers.0.mlp.experts.2.down_proj"
    assert torch.equal(load_weight(out, down).codes, load_weight(source, down).codes)
    for _ in ("by the tensors", "by the config"):
        checkpoint = Checkpoint.open(out, weights=False)
        found = {m.name.removeprefix("model.layers."): m for group in checkpoint.fused_groups for m in group}
        assert {name: str(checkpoint.schemes(found[name])[0]) for name in formats} == formats
        (out / "model.safetensors").unlink(missing_ok=True)
    for pattern, message in (("experts.1", "only some"), ("layers", "no layer to quantize"), ("re:(", "invalid")):
        assert quantize(source, tmp_path / "other", "--ignore", pattern) == 1 and message in capsys.readouterr().err


def test_nothing_is_overwritten_unasked(tmp_path, capsys):
    source, out = Sample("llama-bf16", tmp_path).path, tmp_path / "out"
    assert quantize(source, out) == 0
    before = contents(tmp_path)
    assert quantize(source, out, format="int4") == 1 and "--overwrite" in capsys.readouterr().err
    assert quantize(source, source, "--overwrite") == 1 and "itself" in capsys.readouterr().err
    assert contents(tmp_path) == before

    (out / "notes.txt").write_text("mine")
    assert quantize(source, out, "--overwrite") == 1 and "notes.txt" in capsys.readouterr().err
    (out / "notes.txt").unlink()
    assert quantize(source, out, "--overwrite", "--no-search", format="int4") == 0
    assert load_decoder(Checkpoint.open(out), Options(), "cpu").formats == "int4"


def test_a_failure_midway_leaves_the_old_checkpoint_and_nothing_else(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(export, "SHARD_BYTES", 100_000)
    sample = Sample("llama-bf16", tmp_path)
    assert quantize(sample.path, tmp_path / "out") == 0
    with sample.tensors() as t:
        t["model.layers.1.mlp.down_proj.weight"][0, 0] = torch.nan
    before = contents(tmp_path)
    assert quantize(sample.path, tmp_path / "out", "--overwrite") == 1
    assert "layers.1.mlp.down_proj" in capsys.readouterr().err
    assert contents(tmp_path) == before and len(list(tmp_path.iterdir())) == 2


def test_what_a_killed_run_left_is_removed_and_a_running_one_is_spared(tmp_path):
    for name in "killed", "running":
        (tmp_path / f".out.partial-{name}" / "new").mkdir(parents=True)
    with FileLock(tmp_path / ".out.partial-running" / "lock"):
        assert quantize(ROOT / "qwen2-bf16", tmp_path / "out", format="fp8") == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == [".out.partial-running", "out"]
