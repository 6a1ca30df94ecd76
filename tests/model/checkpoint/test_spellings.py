"""The same model, stored in other ways that occur in the wild, gives the same logits."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from model_support import LAYER, ROOT, Q, Sample, error
from safetensors.torch import load_file, save_file

from cutlass_plans import quantize
from cutlass_plans.weights.weight import join_nibbles, split_nibbles
from mirgemm.model.checkpoint import Checkpoint, CheckpointError, shards
from mirgemm.model.checkpoint.compressed_tensors import spelled
from mirgemm.model.checkpoint.source import HeadersOnly
from mirgemm.model.loading import load_weight


@pytest.fixture
def copy(tmp_path):
    return lambda name: Sample(name, tmp_path)


def replace_layer(tensors, module, new):
    for name in [name for name in tensors if name.startswith(module + ".")]:
        del tensors[name]
    tensors.update({f"{module}.{key}": tensor for key, tensor in new.items()})


@pytest.mark.parametrize("file", sorted(ROOT.glob("*.config-resaved.json")), ids=lambda file: file.name)
def test_config_as_newer_transformers_writes_it_and_windows_saves_it(copy, file):
    sample = copy(file.name.partition(".")[0])
    (sample.path / "config.json").write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    sample.assert_right()


def test_projections_of_one_launch_keep_their_own_tensor_scales(copy):
    sample = copy("llama-nvfp4a16-ct")
    with sample.tensors() as t:
        for module in (LAYER + "self_attn.k_proj", LAYER + "mlp.up_proj"):
            t[f"{module}.weight_global_scale"] /= 4
            t[f"{module}.weight_scale"] = (t[f"{module}.weight_scale"].float() / 4).to(torch.float8_e4m3fn)
    sample.assert_right()


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("llama-w4a16-ct", "self_attn.k_proj"),
        ("llama-gptq-actorder", "mlp.up_proj"),
        ("qwen3moe-nvfp4-modelopt", "mlp.experts.2.gate_proj"),
    ],
)
def test_one_layer_left_in_bf16(copy, device, name, module):
    sample = copy(name)
    dense = load_weight(sample.path, LAYER + module).dequantize().bfloat16()
    with sample.tensors() as t:
        replace_layer(t, LAYER + module, {"weight": dense})
    sample.assert_right(device)


@pytest.mark.parametrize("module", [LAYER + "mlp.gate", "lm_head", "model.embed_tokens"])
def test_a_router_head_or_embedding_is_quantized(copy, module):
    sample = copy("qwen3moe-nvfp4-ct")
    with sample.tensors() as t:
        weight = quantize(t[f"{module}.weight"], "nvfp4")
        t[f"{module}.weight"] = weight.dequantize()
    want = sample.logits()
    with sample.tensors() as t:
        replace_layer(t, module, spelled(weight))
    assert error(sample.logits(), want) < 1e-3


def test_compressed_tensors_with_act_order(copy):
    sample = copy("llama-w4a16-ct")
    want, order = load_weight(sample.path, Q).dequantize(), torch.randperm(256)
    with sample.tensors() as t:
        codes = split_nibbles(t[Q + ".weight_packed"].view(torch.uint8))[:, order]
        t[Q + ".weight_packed"] = join_nibbles(codes).contiguous().view(torch.int32)
        t[Q + ".weight_g_idx"] = (order // 128).int()
    assert torch.equal(load_weight(sample.path, Q).dequantize(), want[:, order])


def test_compressed_tensors_with_unpacked_zero_points(copy):
    sample = copy("qwen3-w4a16-asym-ct")
    zeros = load_weight(sample.path, Q).zeros
    with sample.tensors() as t:
        t[Q + ".weight_zero_point"] = zeros.to(torch.int8) - 8
    sample.assert_right()


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_gptq_with_every_zero_point(copy, version):
    sample, zeros = copy("llama-gptq"), torch.randint(16, (2, 256), dtype=torch.uint8)
    with sample.tensors() as t:
        t[Q + ".qzeros"] = join_nibbles(zeros).view(torch.int32) - (version == "gptq") * 0x11111111
    with sample.json() as config:
        config["quantization_config"].update(checkpoint_format=version, format=version, sym=False)
    assert torch.equal(load_weight(sample.path, Q).zeros, zeros.T)


@pytest.mark.parametrize("index", [None, "in order", "act-order"])
def test_gptq_with_a_short_last_group(copy, device, index):
    """Groups of 96, 96 and 64 inputs."""
    sample, groups = copy("llama-gptq"), torch.arange(256) // 96
    groups = groups[torch.randperm(256)] if index == "act-order" else groups
    with sample.tensors() as t:
        codes = split_nibbles(t[Q + ".qweight"].T.contiguous().view(torch.uint8))
        t[Q + ".scales"] = scales = (2.0 ** torch.randint(-8, -4, (3, 256))).half()
        t[Q + ".qzeros"], t[Q + ".g_idx"] = t[Q + ".qzeros"][[0, 0, 0]], groups.int()
        if index is None:
            del t[Q + ".g_idx"]
    with sample.json() as config:
        config["quantization_config"]["dynamic"] = {f"+:{Q}": {"group_size": 96}}
    dense, got = (codes - 8.0) * scales.T[:, groups], sample.logits(device)
    assert torch.equal(load_weight(sample.path, Q).dequantize(), dense)
    with sample.tensors() as t:
        replace_layer(t, Q, {"weight": dense})
    assert error(got, sample.logits(device)) < sample.tolerance


@pytest.mark.parametrize(
    ("name", "packing", "added"),
    [("llama-gptq", ":auto_gptq", 0), ("llama-gptq", "", 0x11111111), ("qwen2-awq", ":auto_awq", 0)],
)
def test_auto_round_in_each_of_its_packings(copy, name, packing, added):
    sample = copy(name)
    (sample.path / "quantize_config.json").unlink(missing_ok=True)
    with sample.tensors() as t, sample.json() as config:
        t.update({key: t[key] + added for key in t if key.endswith("qzeros")})
        config["quantization_config"] = {"quant_method": "auto-round", "bits": 4, "group_size": 128}
        config["quantization_config"]["packing_format"] = "auto_round" + packing
    sample.assert_right()


def test_model_optimizers_nvfp4_gpt_oss(copy, device):
    sample, stored = copy("gptoss-bf16"), {}
    with sample.tensors() as t:
        for name in [name for name in t if name.endswith("_proj")]:
            experts, _, n = t[name].shape
            weight = quantize(t[name].mT.flatten(0, 1), "nvfp4")
            t[name], codes, scales = (
                x.view(experts, n, -1).mT for x in (weight.dequantize(), weight.codes, weight.scales)
            )
            stored |= {name: codes, f"{name}_weight_scale": scales, f"{name}_weight_scale_2": weight.row_scale[0]}
            stored[f"{name}_input_scale"] = torch.tensor(0.01)
    want = sample.logits(device)
    with sample.tensors() as t, sample.json() as config:
        t.update(stored)
        config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    assert error(sample.logits(device), want) < sample.tolerance and "nvfp4" in sample.load().formats
    with sample.tensors() as t:
        t[LAYER + "mlp.experts.down_proj_weight_scale_2"].zero_()
    with pytest.raises(CheckpointError, match="down_proj_weight_scale_2"):
        sample.load()


@pytest.mark.parametrize("name", ["llama-nvfp4-modelopt", "llama-gptq-actorder", "qwen2-awq"])
def test_the_scheme_is_only_in_a_file_beside_the_config(copy, name):
    sample = copy(name)
    with sample.json() as config:
        del config["quantization_config"]
    if name == "qwen2-awq":
        (sample.path / "quant_config.json").write_text('{"w_bit": 4, "q_group_size": 128, "version": "GEMM"}')
    sample.assert_right()


def test_a_quantized_cache_is_declined_once(copy, caplog):
    sample = copy("llama-nvfp4-modelopt")
    with sample.json("hf_quant_config.json") as config:
        config["quantization"]["kv_cache_quant_algo"] = "FP8"
    with sample.tensors() as t:
        t.update({f"{LAYER}self_attn.{x}_proj.{x}_scale": torch.tensor(3.0) for x in "kv"})
        t.update({f"{LAYER}self_attn.{x}_proj.{x}_bias": torch.ones(1, 2, 1, 64) for x in "kv"})
        t[LAYER + "self_attn.rotary_emb.inv_freq"] = torch.ones(32)
    sample.assert_right()
    assert caplog.text.count("KV cache") == 1


def test_only_the_shards_of_the_index_are_read(copy):
    sample = copy("qwen2-bf16")
    tensors = sorted(load_file(sample.path / "model.safetensors").items())
    for shard in range(2):
        save_file(dict(tensors[shard::2]), sample.path / f"part-{shard}.safetensors")
    weight_map = {name: f"part-{index % 2}.safetensors" for index, (name, _) in enumerate(tensors)}
    (sample.path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (sample.path / "model.safetensors").rename(sample.path / "consolidated.safetensors").write_bytes(b"junk")
    sample.assert_right()
    (sample.path / "part-1.safetensors").unlink()
    with pytest.raises(CheckpointError, match="part-1.safetensors"):
        sample.load()


@pytest.mark.parametrize("kept", ["both", "head"])
def test_tied_embeddings_are_in_memory_once(copy, kept):
    sample = copy("llama-bf16")
    size = sample.load().weight_bytes
    with sample.tensors() as t:
        t["lm_head.weight"] = t["model.embed_tokens.weight"].clone()
        if kept == "head":
            del t["model.embed_tokens.weight"]
    sample.assert_right()
    decoder = sample.load()
    assert decoder.weight_bytes == size
    assert decoder.head.gemms[0].weight.codes.data_ptr() == decoder.embedding.data_ptr()


def test_a_stored_head_that_differs_is_believed(copy):
    sample = copy("llama-bf16")
    with sample.tensors() as t:
        t["lm_head.weight"] = -t["model.embed_tokens.weight"]
    assert error(-sample.logits(), sample.expected["logits"]) < sample.tolerance


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_a_text_model_inside_a_multimodal_one(copy, prefix):
    sample = copy("gemma3-bf16")
    text = json.loads((sample.path / "config.json").read_text())
    del text["rope_theta"], text["rms_norm_eps"]  # transformers' defaults
    (sample.path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    with sample.tensors() as t:
        t.update({name.replace("model.", prefix, 1): t.pop(name) for name in list(t)})
        t["vision_tower.encoder.layers.0.weight"] = torch.ones(3, 3)
    sample.assert_right()
    assert load_weight(sample.path, prefix + "layers.0.mlp.up_proj.weight").format == "bf16"


@pytest.mark.parametrize("transposed", [False, True])
def test_experts_that_transformers_keeps_fused(copy, transposed):
    sample = copy("qwen3moe-bf16")
    with sample.tensors() as t:
        for module in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
            gate, up, down = (
                torch.stack([t.pop(f"{module}.{e}.{x}_proj.weight") for e in range(4)]) for x in ("gate", "up", "down")
            )
            fused = {f"{module}.gate_up_proj": torch.cat([gate, up], 1), f"{module}.down_proj": down}
            t.update({name: tensor.mT if transposed else tensor for name, tensor in fused.items()})
    sample.assert_right()


def test_load_weight_finds_one_of_the_stacked_experts_and_suggests_names():
    path = ROOT / "gptoss-mxfp4"
    blocks = load_file(path / "model.safetensors")[LAYER + "mlp.experts.gate_up_proj_blocks"]
    assert torch.equal(load_weight(path, LAYER + "mlp.experts.5.up_proj").codes, blocks[5, 1::2].flatten(1))
    with pytest.raises(CheckpointError, match=f"nearest name is '{Q}'"):
        load_weight(path, LAYER + "self_attn.qproj")


@pytest.mark.parametrize(
    "pattern",
    [
        Q,
        "q_proj",
        "model.layers.0*",
        "model.layers.0.",
        "*.self_attn",
        r"re:.*\.q_proj$",
        "model.language_model.layers.0.self_attn*",
        "re:language_model.model.*q_proj",
    ],
)
def test_ignore_lists_without_the_tensors(copy, pattern):
    sample = copy("llama-w4a16-ct")
    (sample.path / "model.safetensors").unlink()
    with sample.json() as config:
        config["quantization_config"]["ignore"].append(pattern)
    checkpoint = Checkpoint.open(sample.path, weights=False)
    first, last = checkpoint.fused_groups[0][0], checkpoint.fused_groups[-3][0]
    assert [checkpoint.schemes(matrix)[0].encoding.format for matrix in (first, last)] == ["bf16", "int4"]


def predicted(sample, quantization_config, *names):
    (sample.path / "model.safetensors").unlink()
    with sample.json() as config:
        config["quantization_config"] = quantization_config
    checkpoint = Checkpoint.open(sample.path, weights=False)
    matrices = {matrix.name: matrix for group in checkpoint.fused_groups for matrix in group}
    return [str(checkpoint.schemes(matrices[name])[0]) for name in names]


@pytest.mark.parametrize("method", ["gptq", "auto-round"])
def test_a_projection_outside_the_layers_is_not_expected_in_int4(method):
    config = {"model_type": "gemma4_text", "quantization_config": {"quant_method": method, "bits": 4}}
    checkpoint = Checkpoint.in_memory(config, HeadersOnly({}), "bare")
    found = {m.name: str(checkpoint.schemes(m)[0]) for group in checkpoint.fused_groups for m in group}
    assert (found["model.per_layer_model_projection"], found[Q]) == ("bf16", "int4g128")


def test_model_optimizers_list_of_layers_without_the_tensors(copy):
    listed = {"model.language_model.layers.0.self_attn.q_proj": "FP8", LAYER + "mlp.experts": "NVFP4"}
    listed |= {"lm_head": "W4A16_NVFP4", "model.visual.blocks.0.proj": "W8A16"}
    layers = {name: {"quant_algo": algorithm} for name, algorithm in listed.items()}
    config = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    names = (Q, LAYER + "self_attn.k_proj", LAYER + "mlp.experts.*.up_proj", "lm_head")
    assert predicted(copy("qwen3moe-bf16"), config, *names) == ["fp8", "bf16", "nvfp4 W4A4", "nvfp4"]


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "gptq", "dynamic": {"-:.*q_proj": {}, "+:.*k_proj": {"group_size": 32}}, "lm_head": True},
        {
            "quant_method": "auto-round",
            "extra_config": {Q: {"bits": 16, "data_type": "fp"}, ".*k_proj": {"group_size": 32}, "lm_head": {"bits": 4}}
            | {"model.visual.blocks.0.proj": {"bits": 8}},
        },
    ],
)
def test_settings_by_layer_without_the_tensors(copy, config):
    names = (Q, LAYER + "self_attn.k_proj", LAYER + "self_attn.v_proj", "lm_head")
    found = predicted(copy("qwen2-bf16"), {"bits": 4, "group_size": 64} | config, *names)
    assert found == ["bf16", "int4g32", "int4g64", "int4g64"]


@given(
    st.lists(
        st.tuples(st.sampled_from([torch.uint8, torch.bfloat16, torch.int64]), st.lists(st.integers(1, 4), max_size=3))
    )
)
def test_files_are_read_as_the_library_wrote_them(tmp_path, specs):
    tensors = {str(index): torch.randint(100, shape).to(dtype) for index, (dtype, shape) in enumerate(specs)}
    save_file(tensors, tmp_path / "model.safetensors")
    source = shards.Shards(tmp_path, ["model.safetensors"], {})
    assert set(source.headers) == set(tensors)
    assert all(torch.equal(source.read(name), t) and source.read(name).dtype == t.dtype for name, t in tensors.items())


@pytest.mark.gpu
def test_a_tensor_of_many_pieces_reaches_the_gpu(tmp_path):
    tensor = torch.randint(2**31, (9_000_001,))
    save_file({"a": torch.ones(3).half(), "b": tensor}, tmp_path / "model.safetensors")
    assert torch.equal(shards.Shards(tmp_path, ["model.safetensors"], {}).read("b", "cuda").cpu(), tensor)
