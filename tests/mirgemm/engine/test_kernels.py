"""The engine's kernels against their references, and the references against transformers and the theory."""

import math
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from triton_interpreter import interpreted

from cutlass_plans.runtime.store import fetch_all
from mirgemm import SamplingParams
from mirgemm.engine.kernels.accept import accept
from mirgemm.engine.kernels.draw import NO_TOKEN, draw
from mirgemm.engine.kernels.edits import bias, mask, penalize
from mirgemm.engine.kernels.filters import cutoffs
from mirgemm.engine.kernels.policy import POLICY, pack_policy
from mirgemm.engine.kernels.score import score
from mirgemm.engine.kernels.unpack import BatchBuffers, unpack

POLICIES = [
    {"temperature": 0},
    {"temperature": 1e-9, "top_k": 5},
    {},
    {"temperature": 0.3},
    {"temperature": 1e300},
    {"top_k": 1},
    {"top_k": 50},
    {"top_k": 4500},
    {"top_k": 10**9},
    {"top_p": 1e-9},
    {"top_p": 0.6, "temperature": 0.7},
    {"top_p": 0.9, "top_k": 200, "temperature": 1.5},
    {"min_p": 0.05, "temperature": 2},
    {"min_p": 1.0},
    {"top_k": 300, "top_p": 0.95, "min_p": 0.02},
]


@pytest.fixture
def kernels(device):
    with interpreted() if device == "cpu" else nullcontext():
        yield


@pytest.fixture(params=[301, 9001])
def vocab_size(request, device):
    return 201088 if device == "cuda" and request.param > 301 else request.param


def packed(policies, vocab_size, seed=2**63 + 12345):
    rows = [pack_policy(SamplingParams(**policy), seed + row, vocab_size) for row, policy in enumerate(policies)]
    table = np.frombuffer(bytearray().join(rows), POLICY)
    table["position"] = np.arange(len(rows)) + 7
    return torch.from_numpy(table.view(np.int32).reshape(len(rows), -1))


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def drawn(function, logits, policies, limits):
    sampled, tokens = (torch.full((len(logits),), -7, dtype=torch.int32, device=logits.device) for _ in range(2))
    function(logits, policies, limits, sampled, tokens)
    assert torch.equal(sampled, tokens.clamp(min=0))
    return tokens.tolist()


def odd_logits(vocab_size):
    logits = 4 * torch.randn(6, vocab_size)
    logits[0] = -math.inf
    logits[1] = math.nan
    logits[2, :-3] = -math.inf
    logits[3, 5], logits[3, 6] = math.inf, math.nan
    logits[4, 10:] = torch.finfo(torch.float32).min
    logits[5] = 1.0
    return logits


@pytest.mark.parametrize("ties", [False, True])
def test_cutoffs_and_draws_match_their_references(kernels, device, vocab_size, ties):
    logits = 4 * torch.randn(len(POLICIES), vocab_size)
    logits, policies = logits.round() if ties else logits, packed(POLICIES, vocab_size)
    expected = cutoffs.reference(logits, policies)
    on_device = logits.to(device), policies.to(device)
    assert torch.equal(cutoffs(*on_device).cpu(), expected)
    assert drawn(draw, *on_device, expected.to(device)) == drawn(draw.reference, logits, policies, expected)
    assert drawn(draw, *on_device, None) == drawn(draw.reference, logits, policies, None)


@pytest.mark.parametrize("policy", [{"temperature": 0}, {"top_k": 20, "top_p": 0.9, "min_p": 0.01}])
def test_infinite_and_nan_logits(kernels, device, policy):
    logits, policies = odd_logits(2500), packed([policy] * 6, 2500)
    limits = cutoffs(logits.to(device), policies.to(device))
    assert torch.equal(limits.cpu(), cutoffs.reference(logits, policies))
    tokens = drawn(draw, logits.to(device), policies.to(device), limits)
    assert tokens == drawn(draw.reference, logits, policies, limits.cpu())
    assert tokens[:2] == [NO_TOKEN] * 2 and tokens[2] >= 2497 and tokens[3] == 5 and tokens[4] < 10


@pytest.mark.gpu
@pytest.mark.parametrize("spread", [1e-42, 1e-6, 1, 4])
@pytest.mark.parametrize("vocab_size", [77, 50257, 262144])
def test_cutoffs_of_flat_and_of_peaked_rows_with_far_outliers(spread, vocab_size):
    """A flat row's cutoff may be a neighbour of the reference's, so the kept mass is checked."""
    logits = (spread * torch.randn(8, vocab_size + 1, dtype=torch.float64)).float().cuda()[:, 1:]
    logits[2:4, 3], logits[4:6, ::2], logits[6:, 9] = -1e20, -math.inf, 12
    policies = packed([{"top_p": 0.9, "temperature": 0.7}, {"top_k": vocab_size // 3}] * 4, vocab_size).cuda()
    found = cutoffs(logits, policies)
    assert all(torch.equal(cutoffs(logits, policies), found) for _ in range(20))
    assert torch.equal(found[1::2], logits[1::2].topk(vocab_size // 3).values[:, -1])
    rows, least = logits[::2].double(), found[::2, None]
    masses = (rows / 0.7).softmax(1)
    assert (masses * (rows > least)).sum(1).max() < 0.9 + 1e-6 and (masses * (rows >= least)).sum(1).min() > 0.9 - 1e-6


def test_the_kept_sets_are_those_of_transformers():
    from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    policies = [policy for policy in POLICIES if 0.1 < policy.get("temperature", 1) < 10] * 4
    logits = 3 * torch.randn(len(policies), 5000)
    kept = logits >= cutoffs(logits, packed(policies, 5000))[:, None]
    for row, params in enumerate(SamplingParams(**policy) for policy in policies):
        scores = TemperatureLogitsWarper(params.temperature)(None, logits[row : row + 1].double())
        scores = TopKLogitsWarper(params.top_k or 5000)(None, scores)
        scores = MinPLogitsWarper(params.min_p)(None, TopPLogitsWarper(params.top_p)(None, scores))
        assert torch.equal(kept[row], scores[0].isfinite()), params


def test_ties_at_a_boundary_are_all_kept():
    logits = torch.tensor([[3.0, 2, 2, 2, 1]] * 2)
    assert cutoffs(logits, packed([{"top_k": 2}, {"top_p": 0.5}], 5)).tolist() == [2, 2]


def test_draws_follow_the_distribution_across_blocks(device):
    tokens, probabilities, rows = [3, 900, 2047, 2048, 4200], torch.tensor([0.35, 0.05, 0.1, 0.3, 0.2]), 1500
    logits = torch.full((rows, 4201), -math.inf)
    logits[:, tokens] = probabilities.log() * 0.5
    results = drawn(draw, logits.to(device), packed([{"temperature": 0.5}] * rows, 4201).to(device), None)
    for token, p in zip(tokens, probabilities.tolist(), strict=True):
        assert abs(results.count(token) - rows * p) < 4 * math.sqrt(rows * p * (1 - p))


def test_scores(kernels, device, vocab_size):
    logits, counts = 4 * torch.randn(4, vocab_size), [1, 0, 12, 6]
    logits[2] = logits[2].round()
    chosen = ints([0, 1, 2, vocab_size - 1])
    results = []
    for function, place in (score, device), (score.reference, "cpu"):
        logprobs, tokens = torch.zeros(4, 12, device=place), torch.zeros(4, 12, dtype=torch.int32, device=place)
        function(logits.to(place), chosen.to(place), ints(counts, place), logprobs, tokens)
        results.append((logprobs.cpu(), tokens.cpu()))
    torch.testing.assert_close(*results, atol=4e-6, rtol=0)
    best = logits[3].double().log_softmax(0).float().topk(5)
    torch.testing.assert_close((logprobs[3, 1:6], tokens[3, 1:6].long()), tuple(best))


def test_mask(kernels, device, vocab_size):
    logits = torch.randn(3, vocab_size)
    allowed = np.random.default_rng(0).random((2, vocab_size + -vocab_size % 32)) < 0.5
    masks = torch.from_numpy(np.packbits(allowed, axis=1, bitorder="little").view(np.int32))
    expected = logits.clone()
    expected[[2, 0]] = expected[[2, 0]].where(torch.from_numpy(allowed[:, :vocab_size]), -math.inf)
    for function in mask, mask.reference:
        result = logits.to(device, copy=True)
        function(result, ints([2, 0], device), masks.to(device))
        assert torch.equal(result.cpu(), expected)


def test_penalties(kernels, device):
    logits = torch.randn(3, 3000)
    tokens = torch.cat([torch.randperm(3000)[:1500], torch.randperm(3000)[:7]])
    histories = torch.stack([tokens, torch.randint(3, (1507,))]).int()
    spans, penalties = ints([[2, 0, 1500, 0], [0, 1500, 1507, 0]]), torch.tensor([[1.3, 0.5, 0.25], [1.0, -1.0, 0.0]])
    result, inputs = logits.to(device, copy=True), ints([0] * 3)
    penalize(result, *(each.to(device) for each in (inputs, spans, penalties, histories)))
    penalize.reference(logits, inputs, spans, penalties, histories)
    torch.testing.assert_close(result.cpu(), logits)


@pytest.mark.parametrize("length", [0, 1024, 1030])
def test_drafts_are_penalized_as_if_they_had_been_generated(kernels, device, length):
    inputs, logits = [7, 2000, 1029, 5, 2000, 5, 2001, 2000], torch.randn(8, 2100, device=device)
    before, penalties = Counter({token: token % 3 for token in range(length)}), logits.new_tensor([[1.3, 0.5, 0.25]])
    after = before.copy()
    after.update(inputs[1:])

    def penalized(function, seen, drafts):
        spans, histories = ints([[7, 0, len(seen), drafts]], device), ints([list(seen), list(seen.values())], device)
        function(result := logits.clone(), ints(inputs, device), spans, penalties, histories)
        return result

    assert torch.equal(penalized(penalize, before, 7), penalized(penalize, after, 0))
    torch.testing.assert_close(penalized(penalize, before, 7), penalized(penalize.reference, before, 7))


def test_biases(kernels, device):
    logits, places = torch.randn(3, 3000), torch.randperm(9000)[:300]
    values = torch.randn(300).index_fill_(0, torch.tensor([7]), -torch.inf)
    entries = torch.stack([places // 3000, places % 3000, values.view(torch.int32)], 1).int()
    result = logits.to(device, copy=True)
    bias(result, entries.to(device))
    bias.reference(logits, entries)
    assert torch.equal(result.cpu(), logits) and logits.isinf().sum() == 1


def test_unpack(kernels, device):
    # A prefill chunk of 600 rows, a decode row whose token is still on the device, and a padding row.
    full, windowed = [list(range(100, 139)), [7, 8, 9], []], [list(range(200, 238)), [5], []]
    tokens, sizes = [*range(600), ~1, 0], [len(pages) for pages in full + windowed]
    head = [0, 600, 601, 602, 620, 33, 0, 0, 0, 0, 1, 2, 0]
    offsets = np.cumsum([len(head) + 7 + len(tokens), *sizes]).tolist()
    message = ints(head + offsets + tokens + [page for pages in full + windowed for page in pages], device)
    results = [BatchBuffers.empty(2, 4, 700, 41, torch.device(device)) for _ in range(2)]
    for function, buffers in zip((unpack, unpack.reference), results, strict=True):
        function(message, ints([50, 51], device), buffers, 3, 600)
    torch.testing.assert_close(*map(vars, results))
    batch = results[0].batch(602, 3, 0)
    assert batch.tokens[-3:].tolist() == [599, 51, 0] and batch.positions[-3:].tolist() == [619, 32, 0]
    assert [slots[-2:].tolist() for slots in batch.slots] == [[9 * 16, -1], [5 * 16, -1]]


def test_a_step_goes_on_after_the_drafts_that_its_round_kept(kernels, device):
    # Three sequences of a round keep two of three drafts, none of none, and one of one.
    tokens, starts = ints([1, 2, 3, 4, 5, 6, 7], device), ints([0, 4, 5, 7], device)
    sampled, (kept, counts) = ints([2, 3, 9, 5, 6, 7, 8], device), ints([[0] * 7] * 2, device)
    for function in accept, accept.reference:
        for forced, expected in (1, [0, 0, 0]), (4, [3, 0, 1]), (0, [2, 0, 1]):
            function(kept, counts, tokens, sampled, starts, forced)
            assert counts[:3].tolist() == kept[[0, 4, 5]].tolist() == expected
    # The third and the first go on, the first into its next page, beside a prompt of one token.
    message = ints(
        [0, 1, 2, 3, *(4, 15, 1), *(0, 0, 0), *(17, 18, 20, 21), *(~5, ~0, 3), *(1, 2, 3, 4), 6, 1, 0], device
    )
    for function in unpack, unpack.reference:
        function(message, sampled, out := BatchBuffers.empty(1, 3, 4, 2, torch.device(device)), 3, 2, kept)
        assert out.tokens[:3].tolist() == [8, 9, 3] and out.lengths.tolist() == [5, 17, 1]
        assert out.positions[:3].tolist() == [4, 16, 0] and out.slots[0, :3].tolist() == [20, 48, 64]


def test_the_kernels_compile_without_spills():
    from mirgemm.binaries import engine_kernels

    assert [binary.spill_bytes for binary in fetch_all(engine_kernels("sm_90a"))] == [0] * 8
