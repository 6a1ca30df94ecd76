"""Gives a packed weight new values at its old addresses: for all of the weights that lie in it, or for some."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import layout
from .block_scaled import swizzle
from .packing import GATE_ROWS, Form, PackedWeight, pack_as
from .weight import Weight


def packed_rows(form: Form, widths: Sequence[int], shard: int, device: torch.device) -> Tensor:
    """Where the outputs of one weight lie, among those that were packed with these widths."""
    outputs = torch.arange(widths[shard], device=device)
    if form.gate:
        return outputs + (outputs // GATE_ROWS + shard) * GATE_ROWS
    return outputs + sum(widths[:shard])


def overwrite(target: PackedWeight, widths: Sequence[int], weights: Sequence[Weight | None]) -> None:
    """`target` is dense, or one expert. A weight that is None keeps its values, and so does the bias."""
    form, device = target.form, target.device
    given = {shard: weight for shard, weight in enumerate(weights) if weight is not None}
    any_given = next(iter(given.values()))
    filled = [
        given.get(shard) or any_given.rows(torch.zeros(width, dtype=torch.int64, device=device))
        for shard, width in enumerate(widths)
    ]
    source = pack_as(form, filled)
    if source.form != form:
        raise ValueError(f"the new weights are {source.form}; expected {form}")

    masks: Sequence[Tensor | None] = (None, None, None)
    if len(given) < len(widths):
        rows = torch.cat([packed_rows(form, widths, shard, device) for shard in given])
        masks = _masks(form, torch.zeros(form.rows, 1, dtype=torch.uint8, device=device).index_fill_(0, rows, 0xFF))
    for old, new, mask in zip(target.tensors, source.tensors, masks, strict=False):
        if old is None or new is None:
            continue
        if mask is None:
            old.copy_(new)
        else:
            old, new, mask = (tensor.view(torch.uint8) for tensor in (old, new, mask))
            old ^= (old ^ new) & mask  # flips the bits that differ, where the mask is set


def _masks(form: Form, rows: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    """For the codes, scales and column scales. A layout only moves bits, so it moves a row's mask to the row's bits."""
    encoding, by_float32 = form.encoding, rows.repeat_interleave(4)
    if encoding.format == "bf16":
        return rows, None, by_float32
    if form.block_scaled:
        return rows, swizzle(rows.repeat(1, form.in_features // encoding.group)), by_float32
    codes = layout.tile_codes(rows.repeat(1, form.columns * encoding.code_bits // 8), encoding)
    scale_bytes = form.records * encoding.scale_bytes
    return codes, layout.tile_scales(rows.repeat(1, scale_bytes), encoding) if scale_bytes else None, by_float32
