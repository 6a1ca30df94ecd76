from dataclasses import replace
from itertools import accumulate, zip_longest

import pytest
import torch
from model_support import error

from mirgemm.model.architectures.description import DeltaNetDescription
from mirgemm.model.kernels.delta_net import delta_net, replay
from mirgemm.model.kernels.delta_reference import DeltaHeads, entry_bytes, state_views
from mirgemm.model.kernels.heads import Context
from mirgemm.model.kernels.rows import Norm

SMALL = DeltaNetDescription(key_heads=1, value_heads=2, head_dim=32, taps=4)
PUBLISHED = DeltaNetDescription(key_heads=16, value_heads=48, head_dim=128, taps=4)
PAGES = 8


class Layer:
    """Random constants, random inputs for some sequences, and states that begin as NaN."""

    def __init__(self, description, device, sequences=4, tokens=200):
        self.description, self.device = description, device
        heads, dim = description.value_heads, description.head_dim
        rates = torch.logspace(-3, 1, heads)  # memories from hundreds of tokens to less than one
        constants = torch.randn(description.taps, description.channels) / 2, rates, torch.randn(heads) - 2
        self.heads = DeltaHeads(
            description, *(x.to(device) for x in constants), Norm(torch.randn(dim).to(device), 1e-6)
        )
        self.widths = [description.channels, heads * dim, heads, heads]
        self.inputs = torch.randn(sequences, tokens, sum(self.widths)).bfloat16().to(device)

    def states(self):
        return torch.full((PAGES, self.description.state_bytes + 16), 255, dtype=torch.uint8, device=self.device)

    def run(self, operation, states, chunks, deterministic=False, kept=None):
        """A chunk is (sequence, first position, end), then the pages to read and to write; or rows of padding.

        With `kept`, all rows of a chunk but its first are drafts, of which it keeps so many.
        """
        rows, fields, real = [], [], []
        for chunk in chunks:
            if isinstance(chunk, int):
                rows.append(torch.full_like(self.inputs[0, :chunk], torch.nan))
                fields.append((0, 0, 0))
            else:
                sequence, first, end, *slots = chunk
                rows.append(self.inputs[sequence, first:end])
                fields.append((*(slots or (sequence, sequence)), end))
            real += [not isinstance(chunk, int)] * len(rows[-1])
        fields = torch.tensor(fields, dtype=torch.int32, device=self.device)
        starts = fields.new_tensor(list(accumulate(map(len, rows), initial=0)))
        decodes = next((index for index, own in enumerate(rows) if len(own) > 1), len(rows))
        x = torch.cat(rows)
        qkv, z, b, a = x.split(self.widths, 1)
        if self.description.interleaved:
            qkv, b = z, a = x.tensor_split([sum(self.widths[:2])], 1)
        context = Context(states, fields[:, :2], None, None, starts, fields[:, 2].contiguous(), decodes)
        if kept is None:
            return operation(qkv, z, b, a, self.heads, context, deterministic)[real]
        journal = states.new_full((len(x), entry_bytes(self.description)), 255)
        context, by_row = context._replace(decodes=0, verifies=True, journal=journal), starts.new_zeros(len(x) + 1)
        by_row[starts[:-1]] = starts.new_tensor(kept)
        result = operation(qkv, z, b, a, self.heads, context, deterministic)[real]
        (replay if operation is delta_net else replay.reference)(by_row, self.description, context)
        return result

    def assert_matches_the_reference(self, *steps, deterministic=False, kept=()):
        ours, theirs = self.states(), self.states()
        for chunks, own in zip_longest(steps, kept):
            got = self.run(delta_net, ours, chunks, deterministic, own)
            want = self.run(delta_net.reference, theirs, chunks, kept=own)
            assert (
                max(map(error, got, want)) < 0.05
            )  # a small head's output can nearly cancel, which the norm magnifies
            assert error(got, want) < 0.008
        for got, want in zip(ours, theirs, strict=True):
            if (want == 255).all():
                assert (got == 255).all()
            else:
                assert error(*(state_views(state, self.description)[0] for state in (got, want))) < 0.008


# Prompts shorter than the convolution, whole and ragged chunks, padding, mixed and pure decode, and states that move.
STEPS = [
    [(0, 0, 1), (1, 0, 2), 3, (2, 0, 64), (3, 0, 70)],
    [(2, 64, 65), 1, 0, (3, 70, 72), (0, 1, 3, 0, 4), (1, 2, 3, 1, 5)],
    [(0, 3, 4, 4, 4), 1, (1, 3, 4, 5, 6), (3, 72, 73)],
    [(1, 4, 140, 6, 6), (0, 1, 2)],
]


@pytest.mark.parametrize(
    "description", [SMALL, DeltaNetDescription(2, 4, 32, 3, interleaved=True)], ids=["separate", "interleaved"]
)
def test_packed_sequences_match_the_reference(device, description):
    Layer(description, device).assert_matches_the_reference(*STEPS)


def test_heads_of_the_published_size(device):
    Layer(DeltaNetDescription(1, 1, 128, 4), device).assert_matches_the_reference([(0, 0, 66)], [(0, 66, 67)])


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_published_layer(deterministic):
    layer = Layer(PUBLISHED, "cuda", tokens=1000)
    layer.assert_matches_the_reference(*STEPS, [(3, 73, 1000), (2, 65, 600)], deterministic=deterministic)


def test_a_repeated_token_that_is_never_forgotten(device):
    """All keys are one, and beta is nearly 1: the triangular system at its worst."""
    layer = Layer(SMALL, device)
    layer.inputs[0] = layer.inputs[0, 0].clone()
    layer.inputs[0, :, -4:-2], layer.inputs[0, :, -2:] = 6, -20
    layer.assert_matches_the_reference([(0, 0, 130)])


def cut_in_two_ways(layer, operation, length):
    whole = layer.run(operation, states := layer.states(), [(0, 0, length)], True)
    first = layer.run(operation, pieces := layer.states(), [(1, 0, 3), 2, (0, 0, 2)], True)[3:]
    kept = layer.run(operation, pieces, [(0, 2, 3, 0, 5)], True)
    layer.run(operation, pieces, [(0, 3, 5, 5, 0)], True)  # to be preempted, and resumed from the kept state
    rest = layer.run(operation, pieces, [(0, 3, length, 5, 6), (1, 3, 4)], True)[:-1]
    assert torch.equal(torch.cat([first, kept, rest]), whole)
    assert torch.equal(*(state_views(state, layer.description)[0] for state in (states[0], pieces[6])))
    return whole


def test_deterministic_bits_depend_on_no_cut_or_neighbour(device):
    layer, length = (Layer(PUBLISHED, device), 200) if device == "cuda" else (Layer(SMALL, device), 36)
    assert error(cut_in_two_ways(layer, delta_net, length), cut_in_two_ways(layer, delta_net.reference, length)) < 0.004


@pytest.mark.parametrize("operation", [delta_net, delta_net.reference], ids=["kernel", "reference"])
def test_drafts_get_their_outputs_and_only_the_kept_ones_reach_the_state(device, operation):
    layer = Layer(PUBLISHED if device == "cuda" else DeltaNetDescription(1, 2, 64, 4), device)
    whole, states = layer.run(operation, layer.states(), [(0, 0, 14)], True), layer.states()
    assert torch.equal(layer.run(operation, states, [(0, 0, 3), 2], True, [1, 0]), whole[:3])
    assert torch.equal(layer.run(operation, states, [(1, 0, 2, 3, 3), (0, 2, 8)], True, [0, 4])[2:], whole[2:8])
    assert torch.equal(layer.run(operation, states, [(0, 7, 10, 0, 1)], True, [0]), whole[7:10])
    assert torch.equal(layer.run(operation, states, [(0, 8, 9, 1, 2)], True, [0]), whole[8:9])
    assert torch.equal(layer.run(operation, states, [(0, 9, 11, 2, 2)], True, [1]), whole[9:11])
    assert torch.equal(layer.run(operation, states, [(0, 11, 14, 2, 2)], True), whole[11:])


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_few_rows_in_one_launch_match_the_reference(device, interleaved):
    layer = Layer(
        replace(PUBLISHED if device == "cuda" else DeltaNetDescription(2, 4, 32, 3), interleaved=interleaved), device
    )
    layer.inputs[3] = layer.inputs[3, 0].clone()  # a repeated token
    steps = [
        [(0, 0, 2), (3, 0, 16), 19],
        [(3, 16, 20, 3, 5), (0, 1, 2), 0],
        [(0, 2, 9)],
        [(0, 7, 8), (3, 18, 19, 5, 5)],
    ]
    layer.assert_matches_the_reference(*steps, kept=[[0, 15, 0], [1, 0, 0], [4]])
