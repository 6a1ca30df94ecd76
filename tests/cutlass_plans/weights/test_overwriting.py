import torch
from hypothesis import given
from hypothesis import strategies as st

from cutlass_plans.weights import QUANTIZABLE, Weight, overwrite, pack, pack_gated, quantize


@given(st.sampled_from(["bf16", *QUANTIZABLE]), st.booleans(), st.booleans(), st.data())
def test_overwriting_some_weights_is_packing_them_beside_the_others(format, gated, block_scaled, data):
    widths = data.draw(st.lists(st.integers(1, 40), min_size=2, max_size=3))
    widths, k = widths[:1] * 2 if gated else widths, data.draw(st.sampled_from([32, 96, 256]))
    changed = data.draw(st.sets(st.sampled_from(range(len(widths))), min_size=1))

    def drawn(n):
        return Weight.dense(torch.randn(n, k)) if format == "bf16" else quantize(torch.randn(n, k) * n, format)

    def packed(weights):
        layout = {"block_scaled": block_scaled and format.endswith("fp4")}
        return pack_gated(*weights, **layout) if gated else pack(weights, **layout)

    old, new = list(map(drawn, widths)), [drawn(n) if shard in changed else None for shard, n in enumerate(widths)]
    target, expected = packed(old), packed([b or a for a, b in zip(old, new, strict=True)])
    overwrite(target, widths, new)
    assert all(a is b or torch.equal(a, b) for a, b in zip(target.tensors, expected.tensors, strict=True))
