import random
from dataclasses import replace

import pytest
import torch
from model_support import batch_of, error, nan_pages

from cutlass_plans.runtime.store import fetch
from cutlass_plans.runtime.targets import TARGETS
from mirgemm.model.architectures import AttentionDescription, Rope
from mirgemm.model.batch import PAGE_TOKENS
from mirgemm.model.kernels.heads import Context, Heads
from mirgemm.model.kernels.prefill import attend_prefill, prefill_kernel

PLAIN = AttentionDescription(heads=8, kv_heads=2, head_dim=128, scale=0.2, rope=Rope(()))
BF16 = {
    "plain": PLAIN,
    "window and sinks": replace(PLAIN, heads=16, head_dim=64, window=70, sinks=True),
    "head of 64": replace(PLAIN, heads=16, head_dim=64, sinks=True),
    "head of 256": replace(PLAIN, heads=3, kv_heads=1, head_dim=256, scale=0.1, window=1500),
    "group of 7, not causal": replace(PLAIN, heads=14, causal=False, window=5),
}
CASES = BF16 | {f"{name}, fp8": replace(each, fp8_cache=True) for name, each in BF16.items()}
_lengths = random.Random(0).randrange
# A span is a sequence's first new position and its end, or a number of padding rows.
BATCHES = {
    "one token": [(0, 1)],
    "a short prompt": [(0, 100), 0, 12],
    "one prompt": [(0, 700)],
    "ragged": [(0, 40), (275, 300), 0, (89, 90), (1000, 1333), (0, 129), 3, (127, 128), (6, 9), 70],
    "a chunk on a long prefix": [(9000, 9100), 0, 12],
    "verify": [(5000, 5008), (17, 20), (2040, 2048), 1],
    "a long one among many": [*((n := _lengths(300), n + _lengths(1, 9)) for _ in range(70)), (12000, 12005), (0, 90)],
    "more work than blocks": [(n := _lengths(200), n + _lengths(1, 400)) for _ in range(40)],
}
each_order = pytest.mark.parametrize("deterministic", [False, True], ids=["fast", "deterministic"])


def normal(*shape):
    return torch.randn(shape, device="cuda")


def arguments(description, spans, draw=normal, cache_scale=0.02):
    """Every slot that the batch may not read holds NaN, and so do the queries of padding."""
    size, kv_heads, fp8 = description.head_dim, description.kv_heads, description.fp8_cache
    sinks = torch.randn(description.heads) + 2 if description.sinks else None
    scales = [(torch.rand(kv_heads) + 1) * cache_scale if fp8 else None for _ in "kv"]
    heads = Heads.of(description, "cuda", sinks, cache_scales=scales)
    real = [(index, *span) for index, span in enumerate(spans) if isinstance(span, tuple)]
    pages_each = max(end for *_, end in real) // PAGE_TOKENS + 1
    pages = nan_pages(kv_heads, size, len(spans) * pages_each, "cuda", fp8)
    seen = [(index, begin := max(first + 1 - heads.window, 0), [0] * (end - begin)) for index, first, end in real]
    slots = batch_of(seen, "cuda", 1, pages_each).slots[0]
    pages[slots // PAGE_TOKENS, :, :, slots % PAGE_TOKENS] = heads.to_pages(draw(len(slots), kv_heads, 2, size))
    chunks = [(i, s[0], [0] * (s[1] - s[0])) if isinstance(s, tuple) else s for i, s in enumerate(spans)]
    context = Context.of(batch_of(chunks, "cuda", 1, pages_each, decodes=0), 0, pages)
    q = draw(len(context.slots), description.heads * size).bfloat16()
    q[context.slots < 0] = torch.nan
    return q, heads, context


def worst_row(got, want):
    """A wrong row hides in the error of a whole batch."""
    got, want = got.double(), want.double()
    return ((got - want).norm(dim=1) / want.norm(dim=1).clamp(min=1e-30)).max().item()


def assert_matches(q, heads, context, deterministic=False):
    got, want = (
        attend_prefill(q, heads, context, torch.full_like(q, torch.nan), deterministic),
        attend_prefill.reference(q, heads, context),
    )
    assert error(got, want) < 4e-3 and worst_row(got, want) < 8e-3
    assert not heads.arrivals.any()
    return got


@pytest.mark.parametrize(
    ("case", "deterministic"), [("window and sinks", False), ("plain, fp8", False), ("plain", True)]
)
def test_it_compiles_with_no_spills_and_with_its_gemms_asynchronous(case, deterministic):
    binary = fetch(prefill_kernel(CASES[case], "sm_90a", deterministic))
    assert binary.spill_bytes == 0 and "Performance Loss" not in binary.log
    assert binary.shared_bytes <= TARGETS["sm_90a"].shared_bytes


@pytest.mark.gpu
@each_order
@pytest.mark.parametrize("spans", BATCHES.values(), ids=BATCHES)
@pytest.mark.parametrize("description", CASES.values(), ids=CASES)
def test_it_matches_its_reference_and_reads_only_stored_slots(description, spans, deterministic):
    assert_matches(*arguments(description, spans), deterministic)


@pytest.mark.gpu
@pytest.mark.parametrize("description", CASES.values(), ids=CASES)
def test_outliers_of_a_thousand_times_the_median(description):
    def draw(*shape):
        x = normal(*shape)
        return torch.where(torch.rand_like(x) < 1e-4, x.sign() * 1000 * x.abs().median(), x)

    assert_matches(*arguments(description, [(0, 300), (4000, 4050)], draw, cache_scale=2))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [3, 2200])  # with KV splits and without
@pytest.mark.parametrize("case", ["plain", "plain, fp8", "head of 64", "head of 64, fp8"])
def test_one_distant_key_of_128000_decides(case, rows):
    description, needle = CASES[case], 1234
    q, heads, context = arguments(description, [(128000 - rows, 128000)])
    q.view(rows, description.heads, -1)[..., :16] = 3
    key_and_value = normal(description.kv_heads, 2, description.head_dim)
    key_and_value[:, 0] = 0
    key_and_value[:, 0, :16] = 4
    stored = heads.to_pages(key_and_value)
    context.pages[context.table[0, needle // PAGE_TOKENS], :, :, needle % PAGE_TOKENS] = stored
    value = heads.from_pages(stored)[:, 1].repeat_interleave(description.heads // description.kv_heads, 0)
    assert worst_row(attend_prefill(q, heads, context), value.flatten().expand(rows, -1)) < 8e-3


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["plain", "plain, fp8"])
def test_128000_keys_that_all_count(case):
    assert_matches(*arguments(CASES[case], [(127980, 128000)]))


@pytest.mark.gpu
def test_every_fp8_value_is_read_exactly():
    q, heads, context = arguments(CASES["plain, fp8"], [(0, 1)])
    heads.kv_scales.fill_(1)
    codes = torch.arange(256, dtype=torch.uint8, device="cuda").view(2, 128)
    codes[:, -1] = 0  # NaN
    context.pages[context.table[0, 0], :, 1, 0] = values = codes.view(torch.float8_e4m3fn)
    assert torch.equal(attend_prefill(q, heads, context).view(2, 4, 128), values.bfloat16()[:, None].expand(2, 4, 128))


@pytest.mark.gpu
def test_it_leaves_the_rows_before_its_first_sequence():
    q, heads, context = arguments(PLAIN, [(7, 8), (30, 31), (0, 50)])
    out = attend_prefill(q, heads, context._replace(decodes=2).prefill_part(), torch.ones_like(q))
    assert (out[:2] == 1).all() and torch.equal(out[2:], attend_prefill(q, heads, context)[2:])


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["plain", "plain, fp8"])
def test_pages_beyond_four_gigabytes(case):
    q, heads, context = arguments(CASES[case], [(90, 100)])
    first = 2**32 // context.pages[0].nbytes + 1
    pages = context.pages.new_empty(first + len(context.pages), *context.pages.shape[1:])
    pages[first:] = context.pages
    far = context._replace(pages=pages, table=context.table + first)
    assert torch.equal(attend_prefill(q, heads, far), attend_prefill(q, heads, context))


@pytest.mark.gpu
@each_order
@pytest.mark.parametrize("batch", ["a long one among many", "more work than blocks"])
@pytest.mark.parametrize("case", ["plain", "plain, fp8", "window and sinks", "head of 64, fp8"])
def test_a_thousand_launches_give_the_same_bits(case, batch, deterministic):
    """racecheck cannot see a race between a warp's loads and TMA."""
    given = *arguments(CASES[case], BATCHES[batch]), None, deterministic
    first = attend_prefill(*given)
    assert not sum((attend_prefill(*given) != first).any() for _ in range(1000))
