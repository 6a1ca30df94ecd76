"""Steps that are padded to a graph's shape, and the graphs themselves."""

import family_support
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from model_support import INDEX

from cutlass_plans import matmul, pack, quantize
from cutlass_plans.runtime.graph import Graph
from mirgemm import LLM, SamplingParams
from mirgemm.engine.shapes import Shapes

LIMITS = {"max_num_seqs": 11, "max_num_batched_tokens": 45, "kv_cache_tokens": 2048}
PROMPTS = [[3 + row] * (1 + 3 * row) for row in range(14)]
PARAMS = [
    SamplingParams(
        max_tokens=9 + row % 5, seed=row, ignore_eos=True, logprobs=1, prompt_logprobs=None if row % 3 else 1
    )
    for row in range(14)
]


@given(st.integers(1, 300), st.data())
def test_a_shape_has_room_for_its_step_and_fits_the_buffers(most_sequences, data):
    shapes = Shapes(most_sequences, data.draw(st.integers(most_sequences, 1500)), graphs=True)
    decodes = data.draw(st.integers(0, most_sequences))
    prefills = data.draw(st.integers(int(not decodes), most_sequences - decodes))
    rows = data.draw(st.integers(decodes + prefills, shapes.most_rows)) if prefills else decodes
    shape, _ = shapes.choose(rows, decodes, prefills)
    assert rows <= shape.rows <= shapes.most_rows and decodes <= shape.decodes <= shape.rows
    assert shape.decodes + prefills <= shape.sequences <= shapes.most_padded_sequences
    assert shape.is_decode == (not prefills)


@pytest.mark.parametrize("name", ["gptoss-mxfp4"])
def test_padding_changes_no_result(checkpoints, name):
    plain, padded = (LLM(checkpoints / name, device="cpu", deterministic=True, **LIMITS) for _ in range(2))
    padded._engine._core.worker.shapes = Shapes(11, 45, graphs=True)
    assert padded.generate(PROMPTS, PARAMS) == plain.generate(PROMPTS, PARAMS)


@pytest.mark.gpu
@pytest.mark.parametrize("name", INDEX)
def test_graphs_give_the_bits_of_plain_launches(checkpoints, name):
    graphed, plain = (
        LLM(checkpoints / name, device="cuda", deterministic=True, enforce_eager=eager, **LIMITS)
        for eager in (False, True)
    )
    expected = plain.generate(PROMPTS, PARAMS)
    for _ in range(2):
        assert graphed.generate(PROMPTS, PARAMS) == expected
    assert {shape.is_decode for shape in graphed._engine._core.worker._graphs._graphs} == {True, False}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama-bf16", "gptoss-mxfp4", "qwen35moe-nvfp4a16-ct"])
def test_graphs_that_were_recorded_ahead_give_them_too(checkpoints, name, monkeypatch):
    graphed, plain = (
        LLM(checkpoints / name, device="cuda", deterministic=True, enforce_eager=eager, **LIMITS)
        for eager in (False, True)
    )
    worker = graphed._engine._core.worker
    conclude = worker.conclude
    monkeypatch.setattr(worker, "conclude", lambda step: [conclude(step), *map(worker.record_ahead, [11] * 9)])
    graphed.generate([5, 6], SamplingParams(max_tokens=1))
    assert all(worker.shapes.choose(count, count, 0)[0] in worker._graphs for count in range(1, 12))
    assert graphed.generate(PROMPTS, PARAMS) == plain.generate(PROMPTS, PARAMS)


@pytest.mark.parametrize("name", ["gptoss-mxfp4", "gemma4 per layer"])
def test_a_long_step_that_skips_rows_in_its_last_layer_changes_no_result(
    checkpoints, device, name, tmp_path, monkeypatch
):
    if not (folder := checkpoints / name).exists():
        family_support.save(name, folder := tmp_path)
    options = LIMITS | {"device": device, "deterministic": True, "enforce_eager": True, "enable_prefix_caching": False}
    llm, params = LLM(folder, **options), SamplingParams(max_tokens=2, seed=0, ignore_eos=True, logprobs=1)
    prompts, draws = [list(range(3, 60)), *PROMPTS[:6]], []
    expected, worker = llm.generate(prompts, params), llm._engine._core.worker
    run = worker._run_for_draws
    monkeypatch.setattr("mirgemm.engine.worker.MOST_GRAPHED_ROWS", 8)
    monkeypatch.setattr(worker, "_run_for_draws", lambda step: draws.append(len(step.draw_rows)) or run(step))
    assert llm.generate(prompts, params) == expected
    assert draws[0] == 0 and draws[1] > 1


@pytest.mark.gpu
def test_a_graph_has_the_kernels_of_torch_too():
    weight = pack(quantize(torch.randn(64, 128, device="cuda"), "nvfp4"))
    x, out = (torch.randn(3, width, device="cuda").bfloat16() for width in (128, 64))

    def work():
        return matmul(x * 2, weight, out=out).add_(1)

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        expected = work().clone()
        out.zero_()
        graph, _ = Graph.record(0, work)
        assert not out.any()
        graph.replay()
        assert torch.equal(out, expected)
