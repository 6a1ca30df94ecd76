"""From weights to a projection's products, and from their storages alone to the binaries that those will launch."""

import logging
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cutlass_plans.gemm import gemm_kernels
from cutlass_plans.gemm.stock import block_scaled
from cutlass_plans.runtime import Kernel
from cutlass_plans.weights import Encoding, Form, Gate, PackedWeight, Weight, pack, pack_gated, stack_experts

from ..choices import target_of
from ..kernels.inputs import InputForm, input_kernel
from ..kernels.rows import activate_kernels
from .product import Product
from .projection import Projection

_log = logging.getLogger("mirgemm")


class Member(NamedTuple):
    """One of a projection's linear layers: a weight and a bias for each expert, or one of each if it is dense."""

    weights: Sequence[Weight]
    biases: Sequence[Tensor | None]
    fp4: bool = False  # its input is quantized


class Outline(NamedTuple):
    """What a member's binaries depend on."""

    encoding: Encoding
    act_order: bool = False
    fp4: bool = False


def has_input_scale(weight: Weight) -> bool:
    return weight.input_scale is not None and 0 < weight.input_scale < math.inf


def build_projection(
    members: Sequence[Member], gate: Gate | None = None, stacked: bool = False, deterministic: bool = False
) -> Projection:
    """Packs on the weights' device. Members that agree in encoding and in the form of their input share a product."""
    members, orders = zip(*(_sorted(_of_one_encoding(member)) for member in members), strict=True)

    def agree(a: int, b: int) -> bool:
        (first, order), (second, other) = (members[a], orders[a]), (members[b], orders[b])
        same_order = order is other if order is None or other is None else torch.equal(order, other)
        same_input = first.fp4 == second.fp4 and (not first.fp4 or _input_scales(first) == _input_scales(second))
        return first.weights[0].encoding == second.weights[0].encoding and same_order and same_input

    groups: dict[int, list[int]] = {}
    for index in range(len(members)):
        groups.setdefault(next((first for first in groups if agree(first, index)), index), []).append(index)
    device = members[0].weights[0].device
    arch = target_of(device)
    products = []
    for first, group in groups.items():
        together = [members[index] for index in group]
        scales = {_input_scales(member) for member in together}
        shared = scales.pop() if len(scales) == 1 else None
        scale = None if shared is None else torch.tensor(shared, dtype=torch.float32, device=device)
        order = orders[first]
        form = InputForm(order if stacked or order is None else order[0], None, scale)
        product = Product(_packed(together, gate if len(groups) == 1 else None, stacked), form, tuple(group))
        products.append(product.with_activations(True, arch) if members[first].fp4 else product)
    finish_writes(device)
    return Projection(tuple(products), tuple(member.weights[0].shape[0] for member in members), gate, deterministic)


def finish_writes(device: torch.device) -> None:
    """Our kernels read their constants before they wait for the kernel ahead, so those must be complete."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def projection_kernels(
    outlines: Collection[Outline],
    in_features: int,
    widths: Sequence[int],
    arch: str,
    *,
    gate: Gate | None = None,
    experts: int = 0,
    norm: bool = False,
    rows: bool = False,
    deterministic: bool = False,
) -> list[Kernel]:
    """Every binary of a projection whose members, and their experts, each have any of these outlines."""
    if experts and len({outline.encoding for outline in outlines}) > 1:
        outlines = [*outlines, Outline(Encoding("bf16"))]
    kernels: list[Kernel] = []
    for encoding, act_order, fp4 in outlines:
        quantized = encoding.format if fp4 else None
        # Any of the members may share a launch, so it can be block-scaled if their sum is, and must be if each is.
        whole = Form(encoding, in_features, 8 * sum(widths), gate, experts)
        if fp4 and block_scaled.fits(whole, arch):
            kernels += [input_kernel(in_features, arch, norm=norm, fp4=quantized, codes=True)]
            kernels += block_scaled.kernels(whole, arch, deterministic)
            if all(block_scaled.fits(whole._replace(out_features=width), arch) for width in widths):
                continue
        kernels += gemm_kernels(encoding, arch, deterministic)
        for order in {False, act_order}:  # an act-order layer may happen to be in order
            if norm or rows or order or fp4:
                kernels += [
                    input_kernel(
                        in_features, arch, norm=norm, rows=rows, order=order, fp4=quantized, experts=experts > 0
                    )
                ]
    if gate and (len(set(outlines)) > 1 or any(outline.act_order or outline.fp4 for outline in outlines)):
        kernels += activate_kernels(arch)
    return kernels


def _of_one_encoding(member: Member) -> Member:
    """A grouped plan has one encoding, and BF16 can stand for any."""
    if len(encodings := {weight.encoding.name for weight in member.weights}) == 1:
        return member
    _log.warning(
        "The experts of one layer are stored as %s. They are widened to BF16.", " and ".join(sorted(encodings))
    )
    return Member([Weight.dense(weight.dequantize()) for weight in member.weights], member.biases)


def _sorted(member: Member) -> tuple[Member, Tensor | None]:
    """The member with its act-order groups side by side, and each expert's order of the inputs."""
    weights, orders = zip(*(weight.sorted_by_group() for weight in member.weights), strict=True)
    if all(order is None for order in orders):
        return member._replace(weights=weights), None
    unchanged = torch.arange(weights[0].shape[1], device=weights[0].device)
    return member._replace(weights=weights), torch.stack([unchanged if o is None else o for o in orders]).int()


def _input_scales(member: Member) -> tuple[float | None, ...] | None:
    return tuple(weight.input_scale for weight in member.weights) if all(map(has_input_scale, member.weights)) else None


def _packed(members: Sequence[Member], gate: Gate | None, stacked: bool) -> PackedWeight:
    def one(expert: int) -> PackedWeight:
        weights, biases = [m.weights[expert] for m in members], [m.biases[expert] for m in members]
        return pack_gated(weights[0], weights[1], biases, gate) if gate else pack(weights, biases)

    count = len(members[0].weights)
    return stack_experts(map(one, range(count)), count) if stacked else one(0)
