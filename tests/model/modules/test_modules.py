import copy
import io
from dataclasses import replace

import pytest
import torch
from model_support import Q, Sample, error
from safetensors.torch import load, save
from torch.nn.functional import rms_norm, silu
from torch.utils._python_dispatch import TorchDispatchMode

from cutlass_plans import Gate, Weight, quantize
from mirgemm.model.layers import gemm
from mirgemm.model.layers.building import FusedShard, build_projection
from mirgemm.model.loading import load_weight
from mirgemm.model.modules import Linear, ProjectionPack, SwiGLU
from mirgemm.model.modules.flat import flatten, unflatten

K, TOLERANCE = 256, 6e-3


def weight(n, format, k=K):
    dense = torch.randn(n, k) * 0.05
    if format == "act-order":
        return replace(quantize(dense, "int4"), group_index=torch.randperm(k) // 128)
    return Weight.dense(dense) if format == "bf16" else quantize(dense, format)


def exact(x, w):
    return x.cpu().double() @ w.dequantize().double().T


def calibrated(n, scale=0.01):
    return replace(weight(n, "nvfp4"), input_scale=scale)


@pytest.fixture
def launches(monkeypatch):
    """The names of the operations that gemms have run."""
    seen = []

    def recorded(name, operation):
        return lambda *arguments, **keywords: seen.append(name) or operation(*arguments, **keywords)

    for name in ("matmul", "prepare"):
        monkeypatch.setattr(gemm, name, recorded(name, getattr(gemm, name)))
    return seen


MODULES = {
    "linear": lambda: Linear(weight(40, "nvfp4"), torch.randn(40)),
    "bf16": lambda: Linear(torch.randn(40, K), torch.randn(40)),
    "pack": lambda: ProjectionPack([weight(32, "nvfp4"), weight(8, "bf16"), weight(16, "nvfp4")]),
    "swiglu": lambda: SwiGLU(weight(24, "nvfp4"), weight(24, "nvfp4")),
}


@pytest.fixture(params=MODULES)
def make(request, device):
    return lambda: MODULES[request.param]().to(device)


def run(module, x):
    y = module(x)
    return torch.cat(y, -1) if isinstance(y, tuple) else y


@pytest.mark.parametrize("format", ["bf16", "nvfp4", "act-order"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_linear_takes_any_view_of_any_float_type(device, format, dtype):
    w, bias = weight(301, format), torch.randn(301)
    layer, x = Linear(w, bias).to(device), torch.randn(2, 5, 600).to(device, dtype)[:, 1:, 3:515:2]
    assert layer(x).dtype == dtype
    assert error(layer(x), exact(x, w) + bias) < TOLERANCE
    assert error(layer(x[0, 0]), exact(x[0, 0], w) + bias) < TOLERANCE
    assert layer(x[:, :0]).shape == (2, 0, 301)


def test_a_pack_norms_once_and_launches_once_for_each_format(device, launches):
    weights = [weight(n, format) for n, format in ((64, "nvfp4"), (24, "bf16"), (8, "nvfp4"))]
    biases = [None, torch.randn(24), torch.randn(8)]
    x, norm = torch.randn(5, K).bfloat16(), torch.rand(K).bfloat16() + 0.5
    results = ProjectionPack(weights, biases).to(device)(x.to(device), norm.to(device), 1e-5)
    assert launches == ["prepare", "matmul", "matmul"]
    for got, w, bias in zip(results, weights, biases, strict=True):
        want = exact(rms_norm(x.double(), [K], norm.double(), 1e-5), w)
        assert error(got, want if bias is None else want + bias) < TOLERANCE


@pytest.mark.parametrize(
    ("formats", "gemms"), [(["nvfp4", "nvfp4"], 1), (["nvfp4", "bf16"], 2), (["act-order", "act-order"], 2)]
)
def test_swiglu(device, launches, formats, gemms):
    gate, up = (weight(52, format) for format in formats)
    x = torch.randn(7, K).bfloat16()
    assert error(SwiGLU(gate, up).to(device)(x.to(device)), silu(exact(x, gate)) * exact(x, up)) < 2 * TOLERANCE
    assert launches.count("matmul") == gemms


def test_weights_in_the_same_act_order_share_a_launch(launches):
    first = weight(16, "act-order")
    second, x = replace(weight(8, "int4"), group_index=first.group_index), torch.randn(3, K)
    assert error(ProjectionPack([first, second])(x)[1], exact(x, second)) < TOLERANCE
    assert launches == ["prepare", "matmul"]


@pytest.mark.parametrize("format", ["bf16", "fp8", "nvfp4", "int4"])
@pytest.mark.parametrize(("n", "gate"), [(24, Gate.SILU), (20, Gate.SILU), (32, None), (24, None)])
def test_experts_that_are_packed_together_are_as_if_packed_one_by_one(monkeypatch, format, n, gate):
    monkeypatch.setattr("mirgemm.model.layers.building._WEIGHTS_AT_ONCE", 100 * K)
    shards = [FusedShard([weight(n, format) for _ in range(5)], torch.randn(5, n)) for _ in range(2 if gate else 1)]
    stacked = build_projection(shards, gate, stacked=True).gemms[0].weight
    for e in range(5):
        alone = build_projection([FusedShard([s.weights[e]], [s.biases[e]]) for s in shards], gate).gemms[0].weight
        assert all(a is b or torch.equal(a, b) for a, b in zip(alone.tensors, stacked.expert(e).tensors, strict=True))


@pytest.mark.parametrize("name", ["qwen3-nvfp4-ct", "llama-nvfp4-modelopt"])
def test_fp4_activations_match_the_quantizer(device, name):
    sample = Sample(name)
    layer = Linear(load_weight(sample.path, Q), activations="fp4").to(device)
    assert error(layer(sample.expected["probe_input"].to(device)), sample.expected["probe_output"]) < 0.03


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_on_blackwell_fp4_gemms_are_block_scaled_and_give_the_same_numbers(format):
    members = [FusedShard([calibrated(n) if format == "nvfp4" else weight(n, format)], [None], True) for n in (64, 16)]
    hopper, x = build_projection(members), torch.randn(5, K).bfloat16()
    blackwell = replace(hopper, gemms=(hopper.gemms[0].with_activations(True, "sm_100a"),))
    assert blackwell.gemms[0].weight.form.block_scaled
    assert error(unflatten(*flatten(blackwell), False)(x), hopper(x)) < 1e-3

    plain = replace(hopper, gemms=(blackwell.gemms[0].with_activations(False, "sm_90a"),))
    assert error(plain.each(x)[1], exact(x, members[1].weights[0])) < TOLERANCE < error(hopper(x), plain(x))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ProjectionPack([]), "at least one"),
        (lambda: ProjectionPack(torch.randn(8, K)), "a list"),
        (lambda: ProjectionPack([weight(8, "bf16"), weight(8, "nvfp4", 128)]), "one K"),
        (lambda: ProjectionPack([weight(8, "bf16")], [None, None]), "biases"),
        (lambda: ProjectionPack([calibrated(8), calibrated(8, 0.02)], activations="fp4"), "input scales"),
        (lambda: ProjectionPack([weight(8, "bf16")])(torch.randn(1, K), torch.ones(3)), "norm_weight"),
        (lambda: Linear(weight(8, "nvfp4"), activations="fp4"), "input_scale"),
        (lambda: Linear(weight(8, "int4"), activations="fp4"), "nvfp4 or mxfp4"),
        (lambda: Linear(weight(8, "bf16"), activations="int8"), "activations"),
        (lambda: Linear(weight(8, "bf16"), torch.randn(9)), "bias"),
        (lambda: Linear("q_proj"), "str"),
        (lambda: Linear(weight(8, "bf16"))(torch.randn(2, 96)), "256"),
        (lambda: Linear(weight(8, "bf16"))(torch.ones(2, K, dtype=torch.int32)), "int32"),
        (lambda: Linear(weight(8, "bf16"))(torch.ones(2, K, device="meta")), "meta"),
        (lambda: SwiGLU(weight(8, "bf16"), weight(16, "nvfp4")), "outputs"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_opcheck(make, device):
    calls = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            if function is torch.ops.mirgemm.project.default:
                calls.append(arguments)
            return function(*arguments, **keywords or {})

    module, x = make(), torch.randn(3, K, device=device).bfloat16()
    with Spy():
        module(x)
    (arguments,) = calls
    assert set(torch.library.opcheck(torch.ops.mirgemm.project, arguments).values()) == {"SUCCESS"}


def test_compiles_as_one_graph_for_any_token_count(make, device):
    torch.compiler.reset()
    module = make()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (3, 17):
        x = torch.randn(2, tokens, K, device=device)
        assert torch.equal(run(compiled, x), run(module, x))


@pytest.mark.gpu
def test_inductor_with_a_norm():
    pack = MODULES["pack"]().cuda()
    x, norm = torch.randn(5, K, device="cuda").bfloat16(), torch.rand(K, device="cuda")
    assert all(map(torch.equal, torch.compile(pack, fullgraph=True)(x, norm), pack(x, norm)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODULES)
def test_cuda_graph(name):
    module, x = MODULES[name]().cuda(), torch.randn(5, K, device="cuda").bfloat16()
    run(module, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = run(module, x)
    x.normal_()
    graph.replay()
    assert torch.equal(y, run(module, x))


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_goes_through_safetensors(make, device, assign):
    source, target, x = make(), make(), torch.randn(3, K, device=device)
    assert not torch.equal(run(target, x), run(source, x))
    state = {key: tensor.to(device) for key, tensor in load(save(source.state_dict())).items()}
    target.load_state_dict(state, assign=assign)
    assert torch.equal(run(target, x), run(source, x))


def test_a_state_dict_of_another_layout_changes_nothing():
    target, x = Linear(weight(32, "nvfp4")), torch.randn(3, K)
    before, gated = target(x), SwiGLU(weight(16, "nvfp4"), weight(16, "nvfp4")).state_dict()
    newer = Linear(weight(32, "nvfp4")).state_dict()
    newer["layout"] = torch.tensor(list(bytes(newer["layout"].tolist()).replace(b'"1.', b'"2.')), dtype=torch.uint8)
    for state in (gated, newer, {key: tensor for key, tensor in newer.items() if key != "layout"}):
        with pytest.raises(RuntimeError, match="layout"):
            target.load_state_dict(state, strict=False)
    assert torch.equal(target(x), before)


def test_casts_copies_and_moves_keep_the_packed_data(make, device):
    module, x = make(), torch.randn(3, K, device=device)
    want = run(module, x)
    torch.save(module, file := io.BytesIO())
    changed = [torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(module)]
    changed.append(module.half().double().type(torch.float16).to("cpu", torch.bfloat16).to(device))
    assert all(torch.equal(run(each, x), want) for each in changed)
    assert run(module.to("meta"), x.to("meta")).shape == want.shape


def test_asking_for_a_gradient_is_an_error_and_not_a_silent_zero():
    y = MODULES["linear"]()(torch.randn(2, K, requires_grad=True))
    with pytest.raises(RuntimeError, match="inference"):
        y.sum().backward()


def test_deterministic_rows_have_the_same_bits_at_any_token_count(device):
    layer = Linear(weight(136, "nvfp4", 2048), deterministic=True).to(device)
    x = torch.randn(300, 2048, device=device)
    assert all(torch.equal(layer(x[:tokens])[0], layer(x[:1])[0]) for tokens in (9, 40, 300))
