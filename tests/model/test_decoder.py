import pytest
import torch
from model_support import INDEX, LAYER, Sample, Session, error
from torch.utils._python_dispatch import TorchDispatchMode
from triton_interpreter import interpreted

from mirgemm.model.checkpoint import CheckpointError

EXPERT = LAYER + "mlp.experts.3.down_proj"


@pytest.mark.parametrize("name", INDEX)
def test_every_checkpoint_gives_its_expected_logits(name):
    Sample(name).assert_right()


@pytest.mark.gpu
@pytest.mark.parametrize("name", INDEX)
def test_every_checkpoint_gives_its_expected_logits_on_the_gpu(name):
    Sample(name).assert_right("cuda")


@pytest.mark.parametrize("name", ["gemma4-bf16", "gptoss-mxfp4"])
def test_the_kernels_give_them_too(name):
    sample = Sample(name)
    with interpreted():
        logits = Session(sample.load()).logits((0, 0, sample.ids[:3]))
    assert error(logits, sample.expected["logits"][:3]) < sample.tolerance


@pytest.mark.parametrize("name", ["mistral-bf16", "gemma4-bf16", "gptoss-mxfp4"])
def test_deterministic_logits_depend_on_no_chunk_or_neighbour(device, name):
    sample = Sample(name)
    decoder, ids = sample.load(device, deterministic=True), sample.ids
    whole, session = Session(decoder).logits((0, 0, ids)), Session(decoder, sequences=2)
    first = session.logits((0, 0, ids[::-1]), (1, 0, ids[:30]))[len(ids) :]
    decoded = [session.logits(None, (1, index, [ids[index]]))[1:] for index in (30, 31)]
    assert torch.equal(torch.cat([first, *decoded, session.logits((1, 32, ids[32:]))]), whole)


def test_logits_of_chosen_rows_go_where_they_are_told(device):
    session = Session(Sample("gemma4-bf16").load(device))
    hidden = session.decoder.forward(session.batch((0, 0, [5, 6, 7])), session.cache)
    out, rows = torch.empty(2, 256, device=device), torch.tensor([2, 0], dtype=torch.int32, device=device)
    assert session.decoder.logits(hidden, rows, out) is out
    assert error(out, session.decoder.logits(hidden)[rows]) < 1e-5


@pytest.mark.parametrize("name", ["llama-bf16", "gptoss-bf16", "qwen3moe-bf16"])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "int4"])
def test_quantizing_while_loading(name, format):
    sample = Sample(name)
    decoder = sample.load(quantize=format)
    assert decoder.formats == format and decoder.weight_bytes < 0.5 * sample.load().weight_bytes
    assert sample.tolerance < error(Session(decoder).logits((0, 0, sample.ids)), sample.expected["logits"]) < 0.5


@pytest.mark.parametrize("name", ["qwen3-nvfp4-ct", "llama-nvfp4-modelopt", "qwen3moe-nvfp4-ct"])
def test_a_whole_w4a4_checkpoint_runs_with_fp4_activations(device, name):
    """Flipped roundings compound, so the logits can only be as far from the unquantized ones as the producer's are."""
    sample = Sample(name)
    theirs = error(sample.expected["logits_w4a4"], sample.expected["logits"])
    assert 0.6 * theirs < error(sample.logits(device, activations="fp4"), sample.expected["logits"]) < 1.4 * theirs


@pytest.mark.parametrize(
    ("name", "key"), [("qwen3moe-nvfp4-ct", "input_global_scale"), ("qwen3moe-nvfp4-modelopt", "input_scale")]
)
def test_an_expert_that_calibration_never_reached(tmp_path, name, key):
    sample = Sample(name, tmp_path)
    with sample.tensors() as tensors:
        tensors[f"{EXPERT}.{key}"].zero_()
    sample.assert_right()
    with pytest.raises(CheckpointError, match=f"{EXPERT}.{key}"):
        sample.load(activations="fp4")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama-nvfp4a16-ct", {"activations": "fp4"}, "q_proj.input_global_scale"),
        ("llama-bf16", {"activations": "fp4"}, "no NVFP4 or MXFP4"),
        ("llama-bf16", {"activations": "fp4", "quantize": "nvfp4"}, "input scale"),
        ("llama-gptq", {"quantize": "nvfp4"}, "already in int4"),
        ("llama-bf16", {"quantize": "int3"}, "quantize"),
        ("llama-bf16", {"activations": None}, "activations"),
        ("llama-bf16", {"deterministic": "yes"}, "deterministic"),
    ],
)
def test_options_that_cannot_be_met(name, options, message):
    with pytest.raises(ValueError, match=message):
        Sample(name).load(**options)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama-nvfp4-modelopt", "gptoss-mxfp4"])
def test_a_decode_step_is_one_graph_of_our_kernels_alone(name):
    operators = set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if not function.is_view and "empty" not in function.__name__:
                operators.add(function)
            return function(*arguments, **keywords or {})

    sample = Sample(name)
    session = Session(sample.load("cuda"))
    session.logits((0, 0, sample.ids[:-1]))
    decoder, batch = session.decoder, session.batch((0, len(sample.ids) - 1, sample.ids[-1:]), None)
    with Spy():
        eager = decoder.logits(decoder.forward(batch, session.cache))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = decoder.logits(decoder.forward(batch, session.cache))
    graph.replay()
    assert not operators
    assert torch.equal(replayed[0], eager[0])
    assert error(eager[0], sample.expected["logits"][-1]) < 2 * sample.tolerance
