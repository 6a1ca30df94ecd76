"""Our kernels: compiled here, and run where there is a GPU."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from triton import knobs

from cutlass_plans import Card, Gate, Spec, candidates, make_plan, matmul, quantize_input
from cutlass_plans.gemm.kernel import GemmKernel
from cutlass_plans.gemm.multiply import gemm_kernels
from cutlass_plans.gemm.reference import reference_matmul
from cutlass_plans.gemm.self_test import crowded_specs, ragged_specs, selftest
from cutlass_plans.runtime.launch import preload
from cutlass_plans.runtime.store import fetch_all
from cutlass_plans.runtime.targets import REGISTERS_PER_BLOCK, TARGETS
from cutlass_plans.weights.encoding import ENCODINGS, FP8_ENCODINGS, Encoding, ceil_div
from cutlass_plans.weights.encoding import ENCODINGS_BY_NAME as BY_NAME
from cutlass_plans.weights.packing import Form
from cutlass_plans.weights.samples import random_packed

FORMATS = ["bf16", "fp8", "nvfp4", "mxfp4", "int4g128z"]
FOR_FP8 = ["fp8_for_fp8", "fp8_block_for_fp8", "nvfp4_for_fp8", "int4g128z_for_fp8"]


def own_input(x, form):
    return quantize_input(x) if form.encoding.for_fp8 else x


@pytest.mark.parametrize(
    "name, arch", [*((name, "sm_90a") for name in FORMATS), ("nvfp4", "sm_100a"), ("bf16", "sm_120a")]
)
def test_both_token_regimes_compile_with_no_spills(name, arch):
    form = Form(BY_NAME[name], 4096, 4096)
    tiles = [candidates(Spec(tokens, form), Card(arch))[0].tile for tokens in (1, 4096)]
    assert [tile.wgmma for tile in tiles] == [False, arch == "sm_90a"]
    for binary in fetch_all(GemmKernel(form.encoding, tile, arch) for tile in tiles):
        assert binary.spill_bytes == 0 and "serialized" not in binary.log and "ignored" not in binary.log
        assert 0 < binary.registers * binary.threads <= REGISTERS_PER_BLOCK


@pytest.mark.parametrize("name", ["fp8_block_for_fp8", "nvfp4_for_fp8"])
def test_fp8_inputs_reach_the_fp8_tensor_cores_with_no_spills(name, tmp_path):
    form = Form(BY_NAME[name], 4096, 4096)
    tile = candidates(Spec(4096, form, input_format="fp8"), Card())[0].tile
    (binary,) = fetch_all([GemmKernel(form.encoding, tile, "sm_90a")])
    assert binary.spill_bytes == 0 and "serialized" not in binary.log and "QGMMA" in disassembled(binary, tmp_path)


def disassembled(binary, folder):
    (folder / "cubin").write_bytes(binary.image)
    return subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", folder / "cubin"], text=True)


@pytest.mark.parametrize("name", FORMATS)
def test_a_warp_fences_its_loads_before_it_gives_a_stage_back(name, tmp_path):
    form = Form(BY_NAME[name], 4096, 4096)
    (binary,) = fetch_all([GemmKernel(form.encoding, candidates(Spec(1, form), Card())[0].tile, "sm_90a")])
    code = disassembled(binary, tmp_path)
    # A1T0 is an arrival that announces no bytes: a consumer's.
    events = re.findall(r"\bLDS|FENCE\.VIEW\.ASYNC|ARRIVE\.TRANS64\.A1T0", code)
    assert {events[i - 1] for i, event in enumerate(events) if event.startswith("ARRIVE")} == {"FENCE.VIEW.ASYNC"}


@pytest.mark.parametrize("arch", TARGETS)
def test_every_kernel_has_a_name_of_its_own_and_room_for_a_pipeline(arch):
    kernels = {
        kernel for each in BY_NAME.values() for exact in (False, True) for kernel in gemm_kernels(each, arch, exact)
    }
    assert len({kernel.name for kernel in kernels}) == len(kernels)
    assert all(kernel.stages >= 2 and kernel.shared_bytes <= TARGETS[arch].shared_bytes for kernel in kernels)
    assert all(kernel.tile.scale_words(kernel.encoding) <= 256 for kernel in kernels)  # or TMA refuses the box


@pytest.mark.parametrize("card", [Card(), Card("sm_90a", 114), Card("sm_100a", 148), Card("sm_120a", 188)])
@pytest.mark.parametrize("encoding", [*ENCODINGS, *FP8_ENCODINGS[:5]], ids=lambda encoding: encoding.name)
def test_the_selftest_reaches_every_tile_and_a_second_turn_of_each_persistent_one(encoding, card):
    compiled = {kernel.tile for exact in (False, True) for kernel in gemm_kernels(encoding, card.arch, exact)}
    assert compiled <= {choice.tile for spec in ragged_specs(encoding) for choice in candidates(spec, card)}
    crowded = crowded_specs(encoding, card)
    assert set(crowded) == {tile for tile in compiled if tile.persistent}
    for tile, spec in crowded.items():
        assert tile in [choice.tile for choice in candidates(spec, card)]
        count = ceil_div(spec.tokens, tile.tokens) * ceil_div(spec.form.rows, tile.rows)
        assert count > card.multiprocessors * tile.blocks


@pytest.mark.gpu
@pytest.mark.parametrize("name", BY_NAME)
def test_every_tile_matches_the_reference(name):
    results = list(selftest("cuda", [BY_NAME[name]]))
    assert results and [str(result) for result in results if not result.passed] == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS + FOR_FP8)
@pytest.mark.parametrize(
    "n, k, gate, experts", [(328, 9088, None, 0), (20000, 384, None, 0), (168, 2944, Gate.SILU, 3)]
)
def test_a_deterministic_row_has_the_same_bits_in_every_tile_at_any_token_count(name, n, k, gate, experts):
    weight = random_packed(Form(BY_NAME[name], k, n, gate, experts), "cuda")
    preload(gemm_kernels(weight.form, Card.of("cuda").arch, deterministic=True))
    x = torch.randn(600, k, device="cuda").bfloat16()

    def offsets(tokens):
        return torch.tensor([0, 0, 1, tokens], dtype=torch.int32, device="cuda") if experts else None

    want = matmul(x, weight, offsets=offsets(600), deterministic=True)
    for tokens in (1, 8, 9, 16, 17, 33, 64, 65, 129, 257, 600):
        spec = Spec(tokens, weight.form, deterministic=True, input_format=weight.form.input_format)
        for choice in candidates(spec, Card.of("cuda")):
            out = make_plan(spec, "cuda", choice).execute(
                own_input(x[:tokens], weight.form), weight, want.new_empty(tokens, n), offsets(tokens)
            )
            assert torch.equal(out, want[:tokens]), (tokens, str(choice))


@pytest.mark.parametrize("arch", TARGETS)
def test_the_table_of_experts_fits_beside_every_tile_or_for_hundreds_beside_some(arch):
    for encoding in ENCODINGS:
        for exact in False, True:
            assert all(kernel.tile.has_room_for(32, encoding, arch) for kernel in gemm_kernels(encoding, arch, exact))
            assert candidates(Spec(8, Form(encoding, 512, 512, experts=1024), deterministic=exact), Card(arch))


@pytest.mark.gpu
@pytest.mark.parametrize("experts", [32, 33, 256, 700])
def test_every_tile_finds_its_expert_among_many(experts):
    weight = random_packed(Form(BY_NAME["nvfp4"], 128, 136, experts=experts), "cuda")
    preload(gemm_kernels(weight.form, Card.of("cuda").arch))
    counts = torch.randint(-3, 4, (experts,)).clamp(min=0)
    counts[31], counts[-1] = 300, 9
    offsets = torch.cat([counts.new_zeros(1), counts.cumsum(0)]).to("cuda", torch.int32)
    x = torch.randn(int(counts.sum()), 128, device="cuda").bfloat16()
    want, spec = reference_matmul(x, weight, torch.bfloat16, None, offsets).float(), Spec(len(x), weight.form)
    for choice in candidates(spec, Card.of("cuda")):
        out = make_plan(spec, "cuda", choice).execute(x, weight, x.new_full(want.shape, torch.nan), offsets)
        assert ((out - want).norm(dim=1) <= 0.01 * want.norm(dim=1)).all(), str(choice)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS + FOR_FP8)
@pytest.mark.parametrize("tokens", [1, 8, 16, 32, 64])
def test_thousands_of_launches_give_the_same_bits(name, tokens):
    """A race with TMA may show only once in hundreds of launches, and still pass racecheck."""
    weight = random_packed(Form(BY_NAME[name], 4096, 14336, Gate.SILU), "cuda")
    x = torch.randn(tokens, 4096, device="cuda").bfloat16()
    first = matmul(x, weight)
    for _ in range(10):
        assert (torch.stack([matmul(x, weight) for _ in range(500)]) == first).all()


@pytest.mark.parametrize("next_rows", [16, 301, 8192])
def test_prefetching_a_weight_of_any_size_changes_no_bit(device, next_rows):
    weight, upcoming = (random_packed(Form(Encoding("nvfp4"), 2304, n), device) for n in (301, next_rows))
    x = torch.randn(3, 2304, device=device).bfloat16()
    assert torch.equal(matmul(x, weight.followed_by(upcoming)), matmul(x, weight))


@pytest.mark.gpu
def test_a_chain_of_plans_runs_in_a_graph_on_the_callers_stream_and_from_any_thread():
    weight, x = random_packed(Form(Encoding("nvfp4"), 512, 512), "cuda"), torch.empty(5, 512, device="cuda").bfloat16()

    def chain(product=matmul):
        return product(product(product(x, weight), weight), weight)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(chain).result()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = chain()
    x.normal_()
    graph.replay()
    assert torch.dist(out.float(), chain(reference_matmul).float()) < 1e-2 * out.float().norm()


@pytest.mark.gpu
def test_offsets_past_32_bits():
    weight = random_packed(Form(Encoding("nvfp4"), 64, 70000), "cuda")
    x = torch.randn(32000, 64, device="cuda").bfloat16()
    for dtype in (torch.bfloat16, torch.float32):
        last = matmul(x, weight, out_dtype=dtype)[-3:]
        torch.testing.assert_close(last, reference_matmul(x[-3:], weight, dtype), rtol=2**-7, atol=1e-4)
