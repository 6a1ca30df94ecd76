import json
import shutil

import pytest
import torch
from family_support import FAMILIES, IDS, save
from launch_support import launched_by
from model_support import Session, error
from triton_interpreter import interpreted

from mirgemm.model.architectures import describe
from mirgemm.model.checkpoint import Checkpoint, CheckpointError
from mirgemm.model.export import export
from mirgemm.model.loading import Options, decoder_kernels, load_decoder, resolve

TOLERANCE = 0.03  # rounding to BF16 costs these models 0.006 to 0.016
NEW_KERNELS = ["qwen3_5_moe", "qwen3_next", "gemma4 experts", "gemma4 per layer", "ministral3"]


class Saved:
    def __init__(self, family, folder):
        self.folder, self.logits = folder, save(family, folder)
        self.config = json.loads((folder / "config.json").read_text())

    def load(self, device="cpu", **options):
        return load_decoder(Checkpoint.open(self.folder), Options(**options), device)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {}
    return lambda family: made.get(family) or made.setdefault(family, Saved(family, tmp_path_factory.mktemp("model")))


def in_pieces(decoder):
    """The logits of IDS by chunks and decode steps, in mixed batches with another sequence and padding."""
    session = Session(decoder, sequences=2)
    pieces = [
        session.logits((0, 0, IDS[::-1]), (1, 0, IDS[:2]))[len(IDS) :],
        session.logits((0, 80, [5]), (1, 2, IDS[2:70]), 3)[1:-3],
        session.logits(None, (1, 70, IDS[70:71]))[1:],
        session.logits((1, 71, IDS[71:72]), 0, (0, 81, [6, 7, 8]), decodes=2)[:1],
        session.logits((1, 72, IDS[72:])),
    ]
    return torch.cat(pieces)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_transformers_logits(models, device, family):
    saved = models(family)
    got = in_pieces(saved.load(device))
    assert error(got, saved.logits) < TOLERANCE
    assert max(map(error, got, saved.logits)) < 4 * TOLERANCE


@pytest.mark.parametrize("family", NEW_KERNELS)
def test_deterministic_logits_depend_on_no_chunk_or_neighbour(models, device, family):
    decoder = models(family).load(device, deterministic=True)
    assert torch.equal(in_pieces(decoder), Session(decoder).logits((0, 0, IDS)))


@pytest.mark.parametrize("family", ["qwen3_next", "gemma4 per layer"])
def test_the_kernels_give_them_too(models, family):
    saved = models(family)
    session = Session(saved.load())
    with interpreted():
        logits = torch.cat([session.logits((0, 0, IDS[:2])), session.logits((0, 2, IDS[2:3]))])
    assert error(logits, saved.logits[:3]) < TOLERANCE


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("family", NEW_KERNELS)
def test_the_config_alone_tells_every_binary_and_the_memory(models, monkeypatch, tmp_path, family, deterministic):
    saved, options = models(family), Options(quantize="int4", deterministic=deterministic)
    shutil.copy(saved.folder / "config.json", tmp_path)
    bare, decoder = Checkpoint.open(tmp_path, None, False), load_decoder(Checkpoint.open(saved.folder), options, "cpu")
    assert launched_by(decoder, monkeypatch, "sm_90a") <= set(decoder_kernels(bare, options, "sm_90a"))
    assert resolve(bare, options, None).weight_bytes == pytest.approx(decoder.weight_bytes, rel=0.02)


@pytest.mark.parametrize("family", NEW_KERNELS)
def test_fp8_inputs_cost_less_than_four_bits_do_and_their_binaries_are_listed(models, device, monkeypatch, family):
    saved, options = models(family), {"quantize": "fp8", "activations": "fp8", "deterministic": True}
    decoder = saved.load(device, **options)
    got, four_bits = in_pieces(decoder), Session(saved.load(quantize="nvfp4")).logits((0, 0, IDS))
    assert torch.equal(got, Session(decoder).logits((0, 0, IDS)))
    assert error(got, saved.logits) < error(four_bits, saved.logits)
    if device == "cpu":
        listed = decoder_kernels(Checkpoint.open(saved.folder), Options(**options), "sm_90a")
        assert launched_by(decoder, monkeypatch, "sm_90a") <= set(listed)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "qwen3_vl_moe", "gemma4 per layer"])
def test_what_quantize_writes_is_what_it_gives_while_loading(models, tmp_path, family):
    saved = models(family)
    export(Checkpoint.open(saved.folder), "nvfp4", tmp_path / "out")
    written = load_decoder(Checkpoint.open(tmp_path / "out"), Options(), "cpu")
    got, want = (Session(decoder).logits((0, 0, IDS[:8])) for decoder in (written, saved.load(quantize="nvfp4")))
    assert written.formats == "nvfp4" and error(got, want) < 0.01


@pytest.mark.parametrize(
    "model_type",
    ["qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen3_vl", "qwen3_vl_moe", "gemma4", "gemma4_unified", "ministral3"],
)
def test_keys_that_are_left_out_have_transformers_defaults(model_type):
    spelled_out = pytest.importorskip("transformers").AutoConfig.for_model(model_type).to_json_string(use_diff=False)
    assert describe({"model_type": model_type}) == describe(json.loads(spelled_out))


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("qwen3_5_text", "attn_output_gate", False),
        ("qwen3_5_text", "output_gate_type", "sigmoid"),
        ("qwen3_5_text", "hidden_act", "gelu_new"),
        ("qwen3_5_text", "linear_key_head_dim", 96),
        ("qwen3_5_text", "linear_value_head_dim", 64),
        ("qwen3_5_text", "linear_num_key_heads", 5),
        ("qwen3_5_text", "linear_conv_kernel_dim", 9),
        ("qwen3_next", "layer_types", ["sliding_attention"] * 48),
        ("llama", "layer_types", ["linear_attention"] * 32),
        ("gemma4_text", "num_kv_shared_layers", 27),
        ("gemma4_text", "num_kv_shared_layers", 30),
        ("gemma4_text", "vocab_size_per_layer_input", 1000),
        ("gemma4_unified_text", "enable_moe_block", True),
        ("gemma4_unified_text", "use_bidirectional_attention", "all"),
        ("mistral3", "text_config", {"model_type": "mistral4"}),
    ],
)
def test_an_unsupported_trait_is_refused_by_name(model_type, key, value):
    with pytest.raises(CheckpointError, match=key):
        describe({"model_type": model_type, key: value})


@pytest.mark.parametrize("family", ["qwen3_next", "gemma4 per layer"])
def test_an_fp8_cache_beside_states_windows_and_shared_layers(models, device, family):
    saved = models(family)
    decoder = saved.load(device, kv_cache_dtype="fp8", deterministic=True)
    got = in_pieces(decoder)
    assert 0 < error(got, in_pieces(saved.load(device))) < 0.15
    assert torch.equal(got, Session(decoder).logits((0, 0, IDS)))
