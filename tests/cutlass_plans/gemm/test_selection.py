import torch
from hypothesis import given
from hypothesis import strategies as st

from cutlass_plans import Card, Gate, Spec, candidates
from cutlass_plans.gemm.multiply import gemm_kernels
from cutlass_plans.runtime.targets import TARGETS
from cutlass_plans.weights.encoding import ENCODINGS
from cutlass_plans.weights.packing import Form

forms = st.builds(
    Form,
    st.sampled_from(ENCODINGS),
    st.integers(1, 600).map(lambda units: 32 * units),
    st.integers(1, 210_000),
    st.sampled_from([None, Gate.SILU]),
    st.sampled_from([0, 0, 4, 128]),
    st.just(False),
)
tokens = st.one_of(st.integers(1, 300), st.integers(1, 100_000))
dtypes = st.sampled_from([torch.bfloat16, torch.float32])
cards = st.builds(Card, st.sampled_from(list(TARGETS)), st.integers(20, 200))


@given(st.builds(Spec, tokens, forms, dtypes, st.booleans(), st.booleans(), input_format=st.just("bf16")), cards)
def test_the_choice_is_always_among_the_precompiled_kernels_and_covers_k(spec, card):
    best, *_ = found = candidates(spec, card)
    assert best.tile in [kernel.tile for kernel in gemm_kernels(spec.form, card.arch, spec.deterministic)]
    for choice in found:
        assert choice.microseconds > 0 and (choice.split - 1) * choice.segment_steps < spec.form.k_blocks
        assert choice.split * choice.segment_steps >= spec.form.k_blocks or choice.tile.folds


@given(forms, st.lists(st.tuples(tokens, dtypes, cards), min_size=2, max_size=4))
def test_deterministic_sums_are_cut_by_the_weights_shape_alone(form, cases):
    found = [each for count, dtype, card in cases for each in candidates(Spec(count, form, dtype, False, True), card)]
    assert len({choice.segment_steps for choice in found}) == 1
    assert {choice.tile.k_groups for choice in found} == {1}
