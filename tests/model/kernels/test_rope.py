import pytest
import torch
from model_support import batch_of, error, nan_pages

from mirgemm.model.architectures import AttentionDescription, Rope
from mirgemm.model.architectures.description import QueryScaling
from mirgemm.model.kernels.heads import Context, Heads
from mirgemm.model.kernels.rope import rotate_and_store


def rope(pairs, scale=1.0):
    return Rope(tuple(1e4 ** (-pair / pairs) for pair in range(pairs)), scale)


CASES = {
    "full": AttentionDescription(4, 2, 64, 1.0, rope(32, 1.3)),
    "partial, with every norm": AttentionDescription(9, 3, 80, 1.0, rope(10), qk_norm=True, value_norm=True),
    "gated and scaled": AttentionDescription(3, 1, 64, 1.0, rope(8), gated=True, query_scaling=QueryScaling(0.3, 16)),
    "shared keys": AttentionDescription(4, 2, 64, 1.0, rope(32), qk_norm=True, kv_source=0),
}


@pytest.mark.parametrize("description", CASES.values(), ids=CASES)
def test_rotate_and_store(device, description):
    size, kv_heads = description.head_dim, description.kv_heads
    weights = [torch.randn(size).to(device) if description.qk_norm else None for _ in "qk"]
    heads = Heads.of(description, device, None, *weights)
    batch = batch_of([(0, 14, [0] * 4), None, (1, 100, [0] * 2)], device)
    batch.positions[-1] = 131_071  # a large angle needs a sine that reduces it exactly
    widths = [description.heads * description.query_step, kv_heads * size, kv_heads * size]
    qkv = torch.randn(7, sum(widths), device=device).bfloat16().split(widths, 1)
    stores = description.kv_source is None
    qkv = qkv if stores else (qkv[0], None, None)

    pages, want_pages = (nan_pages(kv_heads, size, 16, device).zero_() for _ in range(2))
    got = rotate_and_store(*qkv, heads, Context.of(batch, 0, pages))
    want = rotate_and_store.reference(*qkv, heads, Context.of(batch, 0, want_pages))
    assert error(got, want) < 1e-3 and (not stores or error(pages, want_pages) < 1e-3)
    assert pages.any(-1).sum() == stores * 6 * kv_heads * 2  # the padding row stored nothing


def test_fp8_pages_are_scaled_by_head_and_saturate(device):
    description = AttentionDescription(3, 3, 64, 1.0, rope(32), fp8_cache=True)
    heads = Heads.of(description, device, cache_scales=torch.tensor([[1, 0.3, 1e-3], [0.7, 1e-3, 20]]))
    batch, qkv = batch_of([(0, 14, [0] * 4)], device), torch.randn(3, 4, 192, device=device).bfloat16()
    qkv[2, 0, 0] = torch.inf
    pages, want = (nan_pages(3, 64, 8, device, fp8=True).zero_() for _ in range(2))
    rotate_and_store(*qkv, heads, Context.of(batch, 0, pages))
    rotate_and_store.reference(*qkv, heads, Context.of(batch, 0, want))
    assert (pages.float() != want.float()).sum() <= 2  # a tie may round the other way
    values = heads.from_pages(pages[batch.slots[0] // 16, :, :, batch.slots[0] % 16])[:, :, 1]
    limits = 448 * heads.kv_scales[:, 1:]
    assert error(values, qkv[2].view(4, 3, 64).clamp(-limits, limits)) < 0.03
