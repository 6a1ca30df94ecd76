"""What the tests of `model` share: editable checkpoints, batches with pages of their own, and a measure of error."""

import json
import shutil
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from mirgemm.model.batch import Batch
from mirgemm.model.cache import PAGE_TOKENS, Layout, PageGroup, Pages, State
from mirgemm.model.checkpoint import Checkpoint
from mirgemm.model.loading import Options, load_decoder

ROOT = Path(__file__).parent / "data" / "checkpoints"
INDEX = json.loads((ROOT / "index.json").read_text())["checkpoints"]
LAYER = "model.layers.0."
Q = LAYER + "self_attn.q_proj"


def error(got, want):
    assert got.shape == want.shape
    got, want = got.detach().double(), want.to(got.device).double()
    return ((got - want).norm() / want.norm()).item()


def nan_cache(group, pages, device):
    """Each layer's tensor, for one group with memory of its own. All bits set is NaN in any float."""
    layout = Layout([group])
    return layout.views(layout.allocate(pages, device).fill_(255))[0]


def nan_pages(kv_heads, head_dim, pages, device, fp8=False):
    kind = Pages(kv_heads, head_dim, dtype=torch.float8_e4m3fn if fp8 else torch.bfloat16)
    return nan_cache(PageGroup(kind, 1), pages, device)[0]


def batch_of(chunks, device, groups=1, pages_each=8, decodes=None):
    """A chunk is (sequence, first position, tokens), None for a padding row, or a number of them.

    A sequence's pages run backwards. `decodes` is by default the number of leading chunks of one row.
    """
    tokens, positions, lengths, tables, slots, counts = [], [], [], [], [], []
    for chunk in chunks:
        real = isinstance(chunk, tuple)
        sequence, first, ids = chunk if real else (0, 0, [0] * (1 if chunk is None else chunk))
        table = [(sequence + 1) * pages_each - 1 - page for page in range(pages_each)]
        own = range(first, first + len(ids))
        tokens += ids
        positions += own
        slots += [table[p // PAGE_TOKENS] * PAGE_TOKENS + p % PAGE_TOKENS if real else -1 for p in own]
        lengths.append(own.stop if real else 0)
        tables.append(table)
        counts.append(len(ids))
    if decodes is None:
        decodes = next((index for index, count in enumerate(counts) if count != 1), len(counts))
    *rows, tables, slots = (
        torch.tensor(values, dtype=torch.int32, device=device)
        for values in (tokens, positions, list(accumulate(counts, initial=0)), lengths, tables, slots)
    )
    return Batch(*rows, [tables] * groups, [slots] * groups, decodes)


class Session:
    """A decoder with a cache whose unused slots hold NaN."""

    def __init__(self, decoder, sequences=1, pages_each=8):
        self.decoder, self.pages_each = decoder, pages_each
        self.cache = [nan_cache(group, sequences * pages_each, decoder.device) for group in decoder.page_groups]

    def batch(self, *chunks, decodes=None):
        groups = self.decoder.page_groups
        batch = batch_of(chunks, self.decoder.device, len(groups), self.pages_each, decodes)
        states = batch.tables[0][:, :1].repeat(1, 2)  # read and written in place
        return replace(batch, tables=[states if isinstance(g.kind, State) else batch.tables[0] for g in groups])

    def logits(self, *chunks, decodes=None):
        return self.decoder.logits(self.decoder.forward(self.batch(*chunks, decodes=decodes), self.cache))


class Sample:
    """One of the tiny checkpoints. With `scratch` it is a copy that may be edited."""

    def __init__(self, name, scratch=None):
        self.path = ROOT / name if scratch is None else shutil.copytree(ROOT / name, scratch / name)
        self.expected = load_file(ROOT / f"{name}.expected.safetensors")
        self.ids = self.expected["input_ids"].tolist()
        self.tolerance = 2 * INDEX[name]["bf16_rel_err"]

    @contextmanager
    def tensors(self):
        file = self.path / "model.safetensors"
        state = {name: tensor.clone() for name, tensor in load_file(file).items()}
        yield state
        file.unlink()
        save_file({name: tensor.contiguous() for name, tensor in state.items()}, file)

    @contextmanager
    def json(self, name="config.json"):
        content = json.loads((self.path / name).read_text())
        yield content
        (self.path / name).write_text(json.dumps(content))

    def load(self, device="cpu", **options):
        return load_decoder(Checkpoint.open(self.path), Options(**options), device)

    def logits(self, device="cpu", **options):
        return Session(self.load(device, **options)).logits((0, 0, self.ids))

    def assert_right(self, device="cpu", **options):
        assert error(self.logits(device, **options), self.expected["logits"]) < self.tolerance
