"""Packs the weights of a fused group into the GEMMs of a projection."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from cutlass_plans.weights import (
    Encoding,
    Form,
    Gate,
    PackedWeight,
    Weight,
    concatenate,
    pack_as,
    stack_experts,
)

from ..choices import target_of
from ..kernels.inputs import InputForm
from .gemm import Gemm, with_best_layout
from .projection import Projection

_WEIGHTS_AT_ONCE = 1 << 25  # of experts that are packed together, which bounds the temporaries
_log = logging.getLogger("mirgemm")


class FusedShard(NamedTuple):
    """One linear layer of a fused group, such as Q: a weight and a bias for each expert, or one of each if dense."""

    weights: Sequence[Weight]
    biases: Sequence[Tensor | None]
    fp4: bool = False  # its input is quantized to its own format
    fp8: bool = False  # or to FP8

    @property
    def encoding(self) -> Encoding:
        return self.weights[0].encoding._replace(for_fp8=self.fp8)


def fused_form(
    encoding: Encoding, shapes: Sequence[Sequence[int]], gate: Gate | None, experts: int, fp4: bool, arch: str | None
) -> Form:
    """Of the packed weight that holds shards of these shapes. A gate is fused only if both of its shards are there."""
    gate = gate if len(shapes) == 2 else None
    out_features = shapes[0][0] if gate else sum(shape[0] for shape in shapes)
    return with_best_layout(Form(encoding, shapes[0][1], out_features, gate, experts), fp4, arch)


def has_input_scale(weight: Weight) -> bool:
    return weight.input_scale is not None and 0 < weight.input_scale < math.inf


def build_projection(
    shards: Sequence[FusedShard], gate: Gate | None = None, stacked: bool = False, deterministic: bool = False
) -> Projection:
    """Packs on the weights' device. Shards that agree in encoding and in the form of their input share a GEMM."""
    shards, orders = zip(*(_sorted(_of_one_encoding(shard)) for shard in shards), strict=True)

    def agree(a: int, b: int) -> bool:
        (first, order), (second, other) = (shards[a], orders[a]), (shards[b], orders[b])
        same_order = order is other if order is None or other is None else torch.equal(order, other)
        same_input = first.fp4 == second.fp4 and (not first.fp4 or _input_scales(first) == _input_scales(second))
        return first.encoding == second.encoding and same_order and same_input

    groups: dict[int, list[int]] = {}
    for index in range(len(shards)):
        groups.setdefault(next((first for first in groups if agree(first, index)), index), []).append(index)
    device = shards[0].weights[0].device
    arch = target_of(device)
    gemms = []
    for first, group in groups.items():
        together, fp4 = [shards[index] for index in group], shards[first].fp4
        scales = {_input_scales(shard) for shard in together}
        shared = scales.pop() if len(scales) == 1 else None
        scale = None if shared is None else torch.tensor(shared, dtype=torch.float32, device=device)
        order = orders[first]
        input = InputForm(order if stacked or order is None else order[0], None, scale)
        weights, shapes = shards[first].weights, [shard.weights[0].shape for shard in together]
        form = fused_form(shards[first].encoding, shapes, gate, len(weights) if stacked else 0, fp4, arch)
        gemms.append(Gemm(_packed(together, form), input, tuple(group)).with_activations(fp4, arch))
    finish_writes(device)
    return Projection(tuple(gemms), tuple(shard.weights[0].shape[0] for shard in shards), gate, deterministic)


def finish_writes(device: torch.device) -> None:
    """Under PDL, our kernels read their constants before earlier kernels have finished, so wait for the writes."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def _of_one_encoding(shard: FusedShard) -> FusedShard:
    """A grouped plan has one encoding, and BF16 can stand for any."""
    if len(encodings := {weight.encoding.name for weight in shard.weights}) == 1:
        return shard
    _log.warning(
        "The experts of one layer are stored as %s. They are dequantized to BF16.", " and ".join(sorted(encodings))
    )
    return FusedShard([Weight.dense(weight.dequantize()) for weight in shard.weights], shard.biases)


def _sorted(shard: FusedShard) -> tuple[FusedShard, Tensor | None]:
    """The shard with its act-order groups side by side, and each expert's order of the inputs."""
    weights, orders = zip(*(weight.sorted_by_group() for weight in shard.weights), strict=True)
    if all(order is None for order in orders):
        return shard._replace(weights=weights), None
    unchanged = torch.arange(weights[0].shape[1], device=weights[0].device)
    return shard._replace(weights=weights), torch.stack([unchanged if o is None else o for o in orders]).int()


def _input_scales(shard: FusedShard) -> tuple[float | None, ...] | None:
    return tuple(weight.input_scale for weight in shard.weights) if all(map(has_input_scale, shard.weights)) else None


def _packed(shards: Sequence[FusedShard], form: Form) -> PackedWeight:
    if form.experts:
        return stack_experts(_packed_experts(shards, form), form.experts)
    return pack_as(form, [shard.weights[0] for shard in shards], [shard.biases[0] for shard in shards])


def _packed_experts(shards: Sequence[FusedShard], form: Form) -> Iterator[PackedWeight]:
    """Packing takes dozens of launches, so small experts that need no padding go through it many at a time."""
    unpadded = form.rows == len(shards) * form.out_features and (len(shards) == 1 or form.gate)
    kinds = ({(w.group_size, w.row_scale is None) for w in shard.weights} for shard in shards)
    joinable = unpadded and all(len(found) == 1 for found in kinds)
    step = max(_WEIGHTS_AT_ONCE // (form.rows * form.in_features), 1) if joinable else 1
    for first in range(0, form.experts, step):
        experts = range(first, min(first + step, form.experts))
        weights = [concatenate([shard.weights[e] for e in experts]) for shard in shards]
        biases = [[bias for e in experts if (bias := shard.biases[e]) is not None] for shard in shards]
        packed = pack_as(form, weights, [torch.cat(own) if own else None for own in biases])
        yield from map(replace(packed, form=form._replace(experts=len(experts))).expert, range(len(experts)))
