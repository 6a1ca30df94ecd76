from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from model_support import batch_of, error, nan_pages

from cutlass_plans.runtime.store import fetch
from mirgemm.model.architectures import AttentionDescription, Rope
from mirgemm.model.architectures.description import QueryScaling
from mirgemm.model.batch import PAGE_TOKENS
from mirgemm.model.kernels.attention import attend
from mirgemm.model.kernels.decode import (
    attend_decode,
    attend_deterministic,
    decode_kernel,
    deterministic_kernel,
    divide_keys,
    rotate_kernel,
)
from mirgemm.model.kernels.heads import COUNTERS, Context, Heads
from mirgemm.model.kernels.rope import rotate_and_store
from mirgemm.model.kernels.store_and_attend import store_and_attend


def rope(pairs, scale=1.0):
    return Rope(tuple(1e4 ** -(pair / pairs) for pair in range(pairs)), scale)


PLAIN = AttentionDescription(heads=8, kv_heads=2, head_dim=128, scale=0.2, rope=rope(64))
CASES = {
    "plain": PLAIN,
    "window and sinks": replace(PLAIN, heads=16, head_dim=64, rope=rope(32, 1.3), window=70, sinks=True),
    "norms": replace(PLAIN, heads=3, kv_heads=1, head_dim=256, rope=rope(40), qk_norm=True, value_norm=True),
    "gated and scaled": replace(PLAIN, heads=12, gated=True, query_scaling=QueryScaling(0.1, 16)),
    "group of 14": replace(PLAIN, heads=28),
    "head of 64": replace(PLAIN, heads=16, head_dim=64, rope=rope(32), sinks=True),
}
CASES |= {f"{name}, fp8": replace(description, fp8_cache=True) for name, description in CASES.items()}
each_kernel = pytest.mark.parametrize("kernel", [attend_decode, attend_deterministic], ids=["fast", "deterministic"])


def test_it_compiles_with_no_spills():
    kernels = [decode_kernel(PLAIN, "sm_90a", 4), decode_kernel(CASES["plain, fp8"], "sm_90a", 8)]
    kernels += [deterministic_kernel(CASES["plain, fp8"], "sm_90a"), rotate_kernel(PLAIN, "sm_90a")]
    assert [fetch(kernel).spill_bytes for kernel in kernels] == [0] * 4


@given(st.integers(1, COUNTERS), st.integers(1, 300))
def test_only_full_clusters_share_a_sequence_and_each_block_has_a_counter(multiprocessors, head_blocks):
    _, split, parts = divide_keys(multiprocessors / head_blocks)
    assert parts == 1 or (split == divide_keys(COUNTERS)[1] and head_blocks * split <= COUNTERS)


def normal(*shape):
    return torch.randn(shape, device="cuda")


def with_outliers(*shape):
    x = normal(*shape)
    return torch.where(torch.rand_like(x) < 1e-4, x.sign() * 1000 * x.abs().median(), x)


def heads_of(description, cache_scale=0.02):
    sinks = torch.randn(description.heads) + 2 if description.sinks else None
    weights = [torch.rand(description.head_dim, device="cuda") + 0.5 if description.qk_norm else None for _ in "qk"]
    scales = [(torch.rand(description.kv_heads) + 1) * cache_scale if description.fp8_cache else None for _ in "kv"]
    return Heads.of(description, "cuda", sinks, *weights, cache_scales=scales)


def widths(description):
    return [description.heads * description.query_step, *[description.kv_heads * description.head_dim] * 2]


def step_of(description, lengths, draw=normal, cache_scale=0.02):
    """A length of 0 is padding. Its inputs are NaN, and so is every slot that the step may not read."""
    size, kv_heads, pages_each = description.head_dim, description.kv_heads, max(lengths) // PAGE_TOKENS + 1
    heads = heads_of(description, cache_scale)
    pages = nan_pages(kv_heads, size, len(lengths) * pages_each, "cuda", description.fp8_cache)
    firsts = [max(length - heads.window, 0) for length in lengths]
    earlier = [(i, firsts[i], [0] * (length - 1 - firsts[i])) for i, length in enumerate(lengths) if length > 1]
    slots = batch_of(earlier, "cuda", 1, pages_each).slots[0]
    pages[slots // PAGE_TOKENS, :, :, slots % PAGE_TOKENS] = heads.to_pages(draw(len(slots), kv_heads, 2, size))
    batch = batch_of([(i, n - 1, [0]) if n else None for i, n in enumerate(lengths)], "cuda", 1, pages_each)
    qkv = draw(len(lengths), sum(widths(description))).bfloat16()
    qkv[torch.tensor(lengths) == 0] = torch.nan
    return *qkv.split(widths(description), 1), heads, Context.of(batch, 0, pages)


def assert_matches(kernel, q, k, v, heads, context):
    expected_pages = context.pages.clone()
    expected = kernel.reference(q, k, v, heads, context._replace(pages=expected_pages))
    got = kernel(q, k, v, heads, context)
    assert error(got, expected) < 4e-3 and not heads.arrivals.any()
    found, wanted = context.pages.float().nan_to_num(-7), expected_pages.float().nan_to_num(-7)
    if heads.description.fp8_cache:  # a value near a tie may round the other way
        assert (found != wanted).sum() <= 1 + k.numel() // 10_000
        torch.testing.assert_close(found, wanted, rtol=2**-3, atol=2**-9)
    else:
        torch.testing.assert_close(found, wanted, rtol=2**-7, atol=1e-4)
    return got


@pytest.mark.gpu
@each_kernel
@pytest.mark.parametrize("description", CASES.values(), ids=CASES)
@pytest.mark.parametrize(
    "lengths",
    [[9000], [3073, 40, 3072], [1, 0, 16, 17, 530], *(list(range(0, 200, step)) for step in (7, 5, 4, 1))],
    ids=len,
)
def test_it_matches_its_reference_and_reads_only_stored_slots(kernel, description, lengths):
    assert_matches(kernel, *step_of(description, lengths))


@pytest.mark.gpu
@each_kernel
@pytest.mark.parametrize("description", CASES.values(), ids=CASES)
def test_outliers_of_a_thousand_times_the_median(kernel, description):
    assert_matches(kernel, *step_of(description, [4000, *range(100, 700, 20)], with_outliers, cache_scale=2))


@pytest.mark.gpu
@each_kernel
def test_a_new_key_and_value_beyond_the_range_saturate(kernel):
    *qkv, heads, context = step_of(CASES["plain, fp8"], [1, 40], cache_scale=1e-3)
    assert_matches(kernel, *qkv, heads, context)
    assert context.pages[context.table[0, 0], :, :, 0].float().abs().amax(-1).eq(448).all()


@pytest.mark.gpu
@each_kernel
@pytest.mark.parametrize("others", [0, 140])  # with KV splits and without
@pytest.mark.parametrize("case", ["plain", "plain, fp8", "head of 64", "head of 64, fp8"])
def test_one_distant_key_of_128000_decides(kernel, case, others):
    description, needle = replace(CASES[case], rope=rope(0)), 1234
    q, k, v, heads, context = step_of(description, [128_000])
    q.view(description.heads, -1)[:, :16] = 3
    assert_matches(kernel, q, k, v, heads, context)
    key_and_value = normal(description.kv_heads, 2, description.head_dim)
    key_and_value[:, 0] = 4 * (torch.arange(description.head_dim) < 16)
    stored = heads.to_pages(key_and_value)
    context.pages[context.table[0, needle // PAGE_TOKENS], :, :, needle % PAGE_TOKENS] = stored
    value = heads.from_pages(stored)[:, 1].repeat_interleave(description.heads // description.kv_heads, 0)

    padded = Context.of(batch_of([(0, 127_999, [0]), *[None] * others], "cuda", 1, 8001), 0, context.pages)
    got = kernel(*(x.expand(1 + others, -1) for x in (q, k, v)), heads, padded)
    assert error(got[0], value.flatten()) < 4e-3


@pytest.mark.gpu
@each_kernel
@pytest.mark.parametrize("lengths", [[9000, 700], [1000] * 300], ids=len)
@pytest.mark.parametrize("case", ["plain", "plain, fp8", "window and sinks, fp8"])
def test_a_thousand_launches_give_the_same_bits(kernel, case, lengths):
    """racecheck cannot see a race between a warp's loads and a bulk copy."""
    step = step_of(CASES[case], lengths)
    first = kernel(*step)
    assert not sum((kernel(*step) != first).any() for _ in range(1000))


@pytest.mark.gpu
@pytest.mark.parametrize("description", CASES.values(), ids=CASES)
def test_a_deterministic_row_has_the_same_bits_however_it_is_reached(description):
    heads, length = heads_of(description), 9300  # beyond the first run of every KV split
    qkv, pages_each = normal(length, sum(widths(description))).bfloat16(), length // PAGE_TOKENS + 1
    pages = nan_pages(description.kv_heads, description.head_dim, pages_each, "cuda", description.fp8_cache)

    def run(*spans, **changes):
        """Each span is a sequence of its own. They share their pages, to which they write what is there already."""
        rows = torch.cat([torch.arange(*span) for span in spans])
        batch = batch_of([(0, first, [0] * (end - first)) for first, end in spans], "cuda", 1, pages_each)
        context = Context.of(batch, 0, pages)._replace(**changes)
        return rows, store_and_attend(*qkv[rows].split(widths(description), 1), heads, context, True)

    _, whole = run((0, length))
    stored = pages.clone()
    edges = [
        0,
        1,
        15,
        16,
        127,
        128,
        700,
        255,
        256,
        1024,
        1050,
        2047,
        2048,
        5000,
        8191,
        8192,
        8200,
        9215,
        9216,
        length - 1,
    ]
    ways = {
        **{f"decode at {at}": run((at, at + 1)) for at in edges},
        "a few decodes": run(*((at, at + 1) for at in edges)),
        "many decodes": run(*((at, at + 1) for at in range(3, length, 31))),
        "a short chunk": run((9200, 9290)),
        "long chunks": run((1000, 3001), (8100, 9300)),
        "mixed": run((9000, 9001), (40, 41), (1020, 1100), (0, 7)),
        "verify": run((8188, 8196), (1020, 1028), (5, 8), verifies=True),
    }
    assert [name for name, (rows, got) in ways.items() if not torch.equal(got, whole[rows])] == []
    assert torch.equal(pages.view(torch.uint8), stored.view(torch.uint8)) and not heads.arrivals.any()

    context = Context.of(batch_of([(0, length - 100, [0] * 100)], "cuda", 1, pages_each), 0, pages.clone())
    q = rotate_and_store.reference(*qkv[-100:].split(widths(description), 1), heads, context)
    assert error(whole[-100:], attend.reference(q, heads, context)) < 4e-3


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_mixed_batch_padded_as_in_a_graph(device, deterministic):
    description = replace(CASES["window and sinks"], heads=4)
    heads = Heads.of(description, device, torch.randn(4))
    pages = nan_pages(2, 64, 32, device)
    slots = batch_of([(sequence, 0, [0] * 90) for sequence in range(3)], device).slots[0]
    pages[slots // PAGE_TOKENS, :, :, slots % PAGE_TOKENS] = pages.new_empty(len(slots), 2, 2, 64).normal_()
    decoding, prefilling = [(0, 90, [0]), (1, 90, [0]), 0, 0], [(2, 90, [0] * 35), (3, 0, [0] * 3), 0, 5]
    batch = batch_of(decoding + prefilling, device, decodes=4)
    qkv = torch.randn(45, 512, device=device).bfloat16().split([256, 128, 128], 1)

    whole = Context.of(batch, 0, pages.clone())
    expected = attend.reference(rotate_and_store.reference(*qkv, heads, whole), heads, whole)
    got = store_and_attend(*qkv, heads, Context.of(batch, 0, pages), deterministic)
    assert error(got, expected) < 4e-3 and not got[40:].any()
    torch.testing.assert_close(pages, whole.pages, rtol=2**-7, atol=1e-4, equal_nan=True)
