"""What the tests of `model` share: editable checkpoints, batches with pages of their own, and a measure of error."""

import json
import shutil
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from mirgemm.model.batch import PAGE_TOKENS, Batch, KVCache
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


def batch_of(chunks, device, groups=1, pages_each=8):
    """A chunk is (sequence, first position, tokens), or None for a padding row. A sequence's pages run backwards."""
    tokens, positions, lengths, tables, slots = [], [], [], [], []
    for chunk in chunks:
        sequence, first, ids = chunk or (0, 0, [0])
        table = [(sequence + 1) * pages_each - 1 - page for page in range(pages_each)]
        own = range(first, first + len(ids))
        tokens += ids
        positions += own
        slots += [table[p // PAGE_TOKENS] * PAGE_TOKENS + p % PAGE_TOKENS if chunk else -1 for p in own]
        lengths.append(own.stop if chunk else 0)
        tables.append(table)
    starts = list(accumulate((len(chunk[2]) if chunk else 1 for chunk in chunks), initial=0))
    *rows, tables, slots = (
        torch.tensor(values, dtype=torch.int32, device=device)
        for values in (tokens, positions, starts, lengths, tables, slots)
    )
    return Batch(*rows, [tables] * groups, [slots] * groups)


class Session:
    """A decoder with a cache whose unused slots hold NaN."""

    def __init__(self, decoder, sequences=1, pages_each=8):
        self.decoder, self.pages_each, groups = decoder, pages_each, decoder.page_groups
        self.cache = KVCache(groups, [sequences * pages_each] * len(groups), decoder.device)
        for layers in self.cache.pages:
            for pages in layers:
                pages.fill_(torch.nan)

    def batch(self, *chunks):
        return batch_of(chunks, self.decoder.device, len(self.decoder.page_groups), self.pages_each)

    def logits(self, *chunks):
        return self.decoder.logits(self.decoder.forward(self.batch(*chunks), self.cache))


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
