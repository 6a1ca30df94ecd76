from dataclasses import replace

import pytest
import torch
from model_support import batch_of, error, nan_pages

from mirgemm.model.architectures import AttentionDescription, Rope
from mirgemm.model.batch import PAGE_TOKENS
from mirgemm.model.kernels.attention import attend
from mirgemm.model.kernels.heads import Context, Heads

PLAIN = AttentionDescription(heads=6, kv_heads=2, head_dim=64, scale=0.2, rope=Rope(()))
CASES = {
    "plain": PLAIN,
    "window and sinks": replace(PLAIN, window=70, sinks=True),
    "head of 80": replace(PLAIN, heads=1, kv_heads=1, head_dim=80),
    "head of 512": replace(PLAIN, heads=2, kv_heads=1, head_dim=512, scale=0.05),
    "fp8": replace(PLAIN, window=70, sinks=True, fp8_cache=True),
}


class Layer:
    """Sequences of random queries, keys and values. Every slot that a batch may not read holds NaN."""

    def __init__(self, description, lengths, device):
        self.description, self.device, self.pages_each = description, device, max(lengths) // PAGE_TOKENS + 1
        size, kv_heads, fp8 = description.head_dim, description.kv_heads, description.fp8_cache
        sinks = torch.randn(description.heads) + 2 if description.sinks else None
        scales = [torch.rand(kv_heads) / 20 + 0.01 if fp8 else None for _ in "kv"]
        self.heads = Heads.of(description, device, sinks, cache_scales=scales)
        self.q = [torch.randn(length, description.heads * size).bfloat16().to(device) for length in lengths]
        self.kv = [self.heads.to_pages(torch.randn(length, kv_heads, 2, size).to(device)) for length in lengths]
        self.pages = nan_pages(kv_heads, size, len(lengths) * self.pages_each, device, fp8)

    def arguments(self, *chunks):
        """A chunk is (sequence, first position, end), or None for a padding row."""
        self.pages.fill_(torch.nan)
        for sequence, first, end in filter(None, chunks):
            seen = max(first + 1 - self.heads.window, 0)
            slots = self.batch([(sequence, seen, end)]).slots[0]
            self.pages[slots // PAGE_TOKENS, :, :, slots % PAGE_TOKENS] = self.kv[sequence][seen:end]
        q = torch.cat([self.q[c[0]][c[1] : c[2]] if c else self.q[0][:1] * torch.nan for c in chunks])
        return q, self.heads, Context.of(self.batch(chunks), 0, self.pages)

    def batch(self, chunks):
        return batch_of([c and (c[0], c[1], [0] * (c[2] - c[1])) for c in chunks], self.device, 1, self.pages_each)


@pytest.mark.parametrize("description", CASES.values(), ids=CASES)
def test_prefill_of_sequences_that_start_anywhere(device, description):
    arguments = Layer(description, [40, 300, 90], device).arguments((0, 0, 40), (1, 275, 300), (2, 89, 90))
    assert error(attend(*arguments), attend.reference(*arguments)) < 4e-3


@pytest.mark.parametrize("description", CASES.values(), ids=CASES)
def test_decode_split_along_the_keys_beside_a_padding_row(device, description):
    arguments = Layer(description, [1, 530], device).arguments((1, 529, 530), None, (0, 0, 1))
    got = attend(*arguments)
    assert error(got, attend.reference(*arguments)) < 4e-3
    assert not got[1].any()


@pytest.mark.parametrize("case", ["plain", "window and sinks", "fp8"])
def test_deterministic_rows_have_the_same_bits_in_prefill_and_decode(device, case):
    layer = Layer(CASES[case], [300, 20], device)
    prefill = attend(*layer.arguments((0, 250, 300)), True)
    assert torch.equal(attend(*layer.arguments((1, 0, 20), (0, 287, 295)), True)[20:], prefill[37:45])
    assert torch.equal(attend(*layer.arguments((0, 290, 291)), True)[0], prefill[40])
    assert error(prefill, attend.reference(*layer.arguments((0, 250, 300)))) < 4e-3


@pytest.mark.parametrize("causal", [True, False])
def test_a_few_rows_of_each_sequence_split_along_the_keys(device, causal):
    layer = Layer(replace(CASES["window and sinks"], causal=causal), [300, 20], device)
    q, heads, context = layer.arguments((0, 250, 262), None, (1, 17, 20))
    got = attend(q, heads, context._replace(verifies=True))
    assert error(got, attend.reference(q, heads, context)) < 4e-3
    assert torch.equal(got, attend(q, heads, context, True))


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_long_sequences_and_a_batch_too_large_to_split(deterministic):
    layer = Layer(PLAIN, [5000] + [40 + 3 * index for index in range(299)], "cuda")
    last_rows = [(index, len(q) - 1, len(q)) for index, q in enumerate(layer.q)]
    results = []
    for chunks in ([(0, 4700, 5000)], last_rows[:1], last_rows):
        arguments = layer.arguments(*chunks)
        results.append(attend(*arguments, deterministic))
        assert error(results[-1], attend.reference(*arguments)) < 4e-3
    if deterministic:
        assert torch.equal(results[0][-1], results[1][0]) and torch.equal(results[1][0], results[2][0])


@pytest.mark.gpu
def test_pages_beyond_two_billion_elements():
    q, heads, context = Layer(PLAIN, [100], "cuda").arguments((0, 90, 100))
    first = 2**31 // context.pages[0].numel() + 1
    pages = context.pages.new_empty(first + len(context.pages), *context.pages.shape[1:])
    pages[first:] = context.pages
    far = context._replace(pages=pages, table=context.table + first)
    assert torch.equal(attend(q, heads, far), attend(q, heads, context))
