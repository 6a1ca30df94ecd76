"""Writes BF16 layers into a fused group, in whatever encoding each of its GEMMs has."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from cutlass_plans.weights import Encoding, PackedWeight, Weight, ceil_div, overwrite, packed_rows

from ..layers.gemm import Gemm
from ..layers.projection import Projection
from ..schemes import quantize_together


def write_weights(projection: Projection, expert: int, given: Mapping[int, Tensor]) -> None:
    """`given` has the new weights by their shards. The orders and scales of the inputs stay as they were calibrated."""
    for gemm in projection.gemms:
        if not (shards := [shard for shard in gemm.shards if shard in given]):
            continue
        dense, order, scale = [given[shard] for shard in shards], gemm.input.order, gemm.input.scale
        if order is not None:
            dense = [weight[:, order[expert] if gemm.weight.form.experts else order] for weight in dense]
        weights = _encoded(dense, gemm.weight.form.encoding)
        if gemm.input.fp4 and scale is not None:  # the epilogue restores the input's scale too
            weights = [
                replace(w, row_scale=scale[expert] * (1 if w.row_scale is None else w.row_scale)) for w in weights
            ]
        by_shard = dict(zip(shards, weights, strict=True))
        widths = [projection.widths[shard] for shard in gemm.shards]
        overwrite(_of_expert(gemm, expert), widths, [by_shard.get(shard) for shard in gemm.shards])


def write_bias(projection: Projection, shard: int, expert: int, bias: Tensor) -> None:
    gemm = next(gemm for gemm in projection.gemms if shard in gemm.shards)
    target, widths = _of_expert(gemm, expert), [projection.widths[each] for each in gemm.shards]
    assert target.bias is not None
    rows = packed_rows(target.form, widths, gemm.shards.index(shard), target.device)
    target.bias[rows] = bias.to(target.device, torch.float32)


def _of_expert(gemm: Gemm, expert: int) -> PackedWeight:
    return gemm.weight.expert(expert) if gemm.weight.form.experts else gemm.weight


def _encoded(dense: Sequence[Tensor], encoding: Encoding) -> list[Weight]:
    """An encoding that `quantize` does not make is filled from a simpler one."""
    format, k = encoding.format, dense[0].shape[1]
    if format == "bf16":
        return list(map(Weight.dense, dense))
    if format == "fp8_block":
        by_row = quantize_together(dense, "fp8", -1)
        return [Weight(format, w.codes, _for_each_group(w.row_scale, k, encoding.group)) for w in by_row]
    if format != "int4":
        return quantize_together(dense, format, encoding.group or -1)
    weights = []
    for weight in quantize_together(dense, format, -1 if k % encoding.group else encoding.group):
        scales = _for_each_group(weight.scales, k, encoding.group)
        zero_type = torch.float32 if encoding.zero_points == "float" else torch.uint8
        zeros = None if encoding.zero_points == "none" else torch.full_like(scales, 8, dtype=zero_type)
        weights.append(Weight(format, weight.codes, scales, zeros, group=encoding.group))
    return weights


def _for_each_group(scales: Tensor | None, k: int, group: int) -> Tensor:
    """From a scale for each group, or for each row."""
    assert scales is not None
    return scales.view(len(scales), -1).expand(-1, ceil_div(k, group)).contiguous()
