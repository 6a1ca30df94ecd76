"""A recurrent state cannot be cut back, so a pass that verifies drafts leaves it alone and keeps a journal.

The journal has what each row would do to the state. Once it is known which drafts are kept, their rows are replayed.
"""

import torch
from torch import Tensor

from .architectures import DeltaNetDescription, Description
from .batch import Batch
from .cache import Cache
from .decoder import Decoder
from .kernels.delta_net import replay
from .kernels.delta_reference import entry_bytes
from .kernels.heads import Context


def journal_bytes(description: Description) -> int:
    """Of one row, in all layers."""
    return sum(map(entry_bytes, _recurrent(description).values()))


def empty_journals(description: Description, rows: int, device: torch.device) -> dict[int, Tensor]:
    """For `Batch.journals`."""
    return {
        index: torch.zeros(rows, entry_bytes(own), dtype=torch.uint8, device=device)
        for index, own in _recurrent(description).items()
    }


def advance_states(decoder: Decoder, batch: Batch, cache: Cache, kept: Tensor) -> None:
    """After the batch's forward pass. The sequence that starts at row r keeps that row and `kept[r]` drafts."""
    for index, own in _recurrent(decoder.description).items():
        layer = decoder.layers[index]
        replay(kept, own, Context.of(batch, layer.page_group, cache[layer.page_group][layer.place], index))


def _recurrent(description: Description) -> dict[int, DeltaNetDescription]:
    halves = (layer.attention for layer in description.layers)
    return {index: half for index, half in enumerate(halves) if isinstance(half, DeltaNetDescription)}
