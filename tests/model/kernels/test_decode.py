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
from mirgemm.model.kernels.decode import attend_decode, decode_kernel, divide_keys, store_and_attend
from mirgemm.model.kernels.heads import COUNTERS, Context, Heads
from mirgemm.model.kernels.rope import rotate_and_store


def rope(pairs, scale=1.0):
    return Rope(tuple(1e4 ** -(pair / pairs) for pair in range(pairs)), scale)


PLAIN = AttentionDescription(heads=8, kv_heads=2, head_dim=128, scale=0.2, rope=rope(64))
CASES = {
    "plain": PLAIN,
    "window and sinks": replace(PLAIN, heads=16, head_dim=64, rope=rope(32, 1.3), window=70, sinks=True),
    "norms": replace(PLAIN, heads=3, kv_heads=1, head_dim=256, rope=rope(40), qk_norm=True, value_norm=True),
    "gated and scaled": replace(PLAIN, heads=12, gated=True, query_scaling=QueryScaling(0.1, 16)),
    "group of 14": replace(PLAIN, heads=28),
}


def test_it_compiles_with_no_spills():
    assert [fetch(decode_kernel(PLAIN, "sm_90a", warps)).spill_bytes for warps in (4, 8)] == [0, 0]


@given(st.integers(1, COUNTERS), st.integers(1, 300))
def test_only_full_clusters_share_a_sequence_and_each_block_has_a_counter(multiprocessors, head_blocks):
    _, split, parts = divide_keys(multiprocessors / head_blocks)
    assert parts == 1 or (split == divide_keys(COUNTERS)[1] and head_blocks * split <= COUNTERS)


@pytest.mark.gpu
@pytest.mark.parametrize("description", CASES.values(), ids=CASES)
@pytest.mark.parametrize(
    "lengths",
    [[9000], [3073, 40, 3072], [1, 0, 16, 17, 530], *(list(range(0, 200, step)) for step in (7, 5, 4, 1))],
    ids=len,
)
def test_it_matches_its_reference_and_reads_only_stored_slots(description, lengths):
    size, kv_heads, pages_each = description.head_dim, description.kv_heads, max(lengths) // PAGE_TOKENS + 1
    sinks = torch.randn(description.heads) + 2 if description.sinks else None
    weights = [torch.rand(size, device="cuda") + 0.5 if description.qk_norm else None for _ in range(2)]
    heads = Heads.of(description, "cuda", sinks, *weights)
    pages = nan_pages(kv_heads, size, len(lengths) * pages_each, "cuda")

    firsts = [max(length - heads.window, 0) for length in lengths]
    earlier = [(i, firsts[i], [0] * (length - 1 - firsts[i])) for i, length in enumerate(lengths) if length > 1]
    slots = batch_of(earlier, "cuda", 1, pages_each).slots[0]
    pages[slots // PAGE_TOKENS, :, :, slots % PAGE_TOKENS] = pages.new_empty(len(slots), kv_heads, 2, size).normal_()
    batch = batch_of([(i, n - 1, [0]) if n else None for i, n in enumerate(lengths)], "cuda", 1, pages_each)
    widths = [description.heads * description.query_step, kv_heads * size, kv_heads * size]
    qkv = torch.randn(len(lengths), sum(widths), device="cuda").bfloat16()
    qkv[torch.tensor(lengths) == 0] = torch.nan

    expected_pages = pages.clone()
    expected = attend_decode.reference(*qkv.split(widths, 1), heads, Context.of(batch, 0, expected_pages))
    assert error(attend_decode(*qkv.split(widths, 1), heads, Context.of(batch, 0, pages)), expected) < 4e-3
    torch.testing.assert_close(pages, expected_pages, rtol=2**-7, atol=1e-4, equal_nan=True)
    assert not heads.arrivals.any()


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
