"""Packs weights, once, into the operand that every plan takes at every token count."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import block_scaled as block_scaled_layout
from . import layout
from .encoding import K_BLOCK, TILE_ROWS, Encoding, Gate, ceil_div, round_up
from .formats import FP4_GROUP
from .fp8_recoding import bf16_operand, fp8_operand, to_fp8
from .recoding import dequantize, recode
from .weight import Weight

LAYOUT_VERSION = 1  # of a PackedWeight's tensors, for those who store them
GATE_ROWS = 8  # gate and up alternate in runs of 8 rows, so that one thread accumulates both halves of an output


class Form(NamedTuple):
    """All that a plan must know of a packed weight."""

    encoding: Encoding
    in_features: int
    out_features: int  # of the result: with a gate, the width of gate and of up alike
    gate: Gate | None = None
    experts: int = 0  # 0: not stacked
    block_scaled: bool = False  # laid out for FP4 tensor cores, by `block_scaled.py`; it then takes FP4 inputs

    @property
    def input_format(self) -> str:
        """Of the inputs that its layout is made for."""
        return self.encoding.format if self.block_scaled else self.encoding.activations

    @property
    def rows(self) -> int:
        """Packed rows, of one expert."""
        rows = 2 * round_up(self.out_features, GATE_ROWS) if self.gate else self.out_features
        return rows if self.encoding.format == "bf16" else round_up(rows, TILE_ROWS)

    @property
    def k_blocks(self) -> int:
        return ceil_div(self.in_features, K_BLOCK)

    @property
    def columns(self) -> int:
        """Packed K. TMA needs BF16 rows of whole 16 bytes."""
        return round_up(self.in_features, 8 if self.encoding.format == "bf16" else K_BLOCK)

    @property
    def records(self) -> int:
        """Records of scales along K."""
        return ceil_div(self.in_features, self.encoding.scale_span)

    @property
    def nbytes(self) -> int:
        """Of the packed codes and scales."""
        encoding, rows = self.encoding, self.rows
        if self.block_scaled:
            blocks = self.in_features // encoding.group
            return rows * self.in_features // 2 + block_scaled_layout.swizzled_bytes(rows, blocks)
        row = self.columns * encoding.code_bits // 8 + self.records * encoding.scale_bytes
        return max(self.experts, 1) * rows * row


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A weight in the layout that its form says, with its epilogue's operands. BF16 codes stay row-major."""

    form: Form
    codes: Tensor = field(repr=False)
    scales: Tensor | None = field(repr=False)
    column_scale: Tensor | None = field(repr=False)  # float32, one for each packed row
    bias: Tensor | None = field(repr=False)  # likewise
    upcoming: Tensor | None = field(default=None, repr=False, kw_only=True)  # see `followed_by`

    def __post_init__(self) -> None:
        if not all(tensor is None or tensor.is_contiguous() for tensor in self.tensors):
            raise ValueError("a packed weight's tensors must be contiguous")

    @property
    def tensors(self) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
        return self.codes, self.scales, self.column_scale, self.bias

    @property
    def addresses(self) -> list[int]:
        return [0 if tensor is None else tensor.data_ptr() for tensor in self.tensors]

    @cached_property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors if tensor is not None)

    def to(self, device: torch.device | str) -> "PackedWeight":
        return _finished(self._map(lambda tensor: tensor.to(device)))

    def followed_by(self, weight: "PackedWeight") -> "PackedWeight":
        """The same weight, whose small-M plans end by fetching the start of `weight` into L2. No result changes."""
        if weight.device != self.device:
            raise ValueError(f"the next weight is on {weight.device}; expected {self.device}")
        return replace(self, upcoming=weight.codes)

    def expert(self, index: int) -> "PackedWeight":
        """A view of one of the stacked weights."""
        one = self._map(lambda tensor: tensor.unflatten(0, (self.form.experts, -1))[index])
        return replace(one, form=self.form._replace(experts=0))

    def dequantized(self, input_format: str = "bf16") -> Tensor:
        """The [packed rows, K] that the tensor cores multiply such inputs by. The column scale is not in it.

        It is bfloat16, but float32 for FP8 blocks with FP8 inputs.
        """
        codes, scales, encoding = self.codes, self.scales, self.form.encoding
        if self.form.block_scaled and scales is not None:
            return block_scaled_layout.read_operand(encoding.format, codes, scales).dequantize().bfloat16()
        if encoding.format != "bf16":
            codes = layout.untile_codes(codes, encoding)
        if scales is not None:
            scales = layout.untile_scales(scales, encoding)
        operand = (fp8_operand if input_format == "fp8" else bf16_operand) if encoding.for_fp8 else dequantize
        return operand(codes, scales, encoding)[:, : self.form.in_features]

    widened = dequantized  # its other public name

    def _map(self, change: Callable[[Tensor], Tensor]) -> "PackedWeight":
        codes, *others = self.tensors
        return PackedWeight(self.form, change(codes), *(None if other is None else change(other) for other in others))


def pack(
    weights: Weight | Sequence[Weight],
    biases: Tensor | Sequence[Tensor | None] | None = None,
    *,
    block_scaled: bool = False,
    activations: str = "bf16",
) -> PackedWeight:
    """Packs one weight, or several of one encoding and K side by side, each with its own scales and bias.

    With `activations="fp8"` a quantized weight is laid out for Hopper's FP8 tensor cores.
    """
    weights = [weights] if isinstance(weights, Weight) else list(weights)
    biases = [biases] if isinstance(biases, Tensor) else biases
    form = _shared_form(weights, sum(weight.shape[0] for weight in weights), block_scaled, activations)
    return _pack(form, weights, biases, lambda parts: parts[0] if len(parts) == 1 else torch.cat(parts))


def pack_gated(
    gate_weight: Weight,
    up_weight: Weight,
    biases: Sequence[Tensor | None] | None = None,
    gate: Gate = Gate.SILU,
    *,
    block_scaled: bool = False,
    activations: str = "bf16",
) -> PackedWeight:
    """Packs two projections whose outputs `gate` joins into the result."""
    if gate_weight.shape != up_weight.shape:
        raise ValueError(f"the gate is {list(gate_weight.shape)} and up is {list(up_weight.shape)}; expected one shape")
    form = _shared_form([gate_weight, up_weight], gate_weight.shape[0], block_scaled, activations)._replace(gate=gate)

    def interleave(parts: list[Tensor]) -> Tensor:
        runs = [_pad_to(part, form.rows // 2).unflatten(0, (-1, GATE_ROWS)) for part in parts]
        return torch.stack(runs, 1).flatten(0, 2)

    return _pack(form, [gate_weight, up_weight], biases, interleave)


def pack_as(form: Form, weights: Sequence[Weight], biases: Sequence[Tensor | None] | None = None) -> PackedWeight:
    """Packs one expert, or a dense weight, with the gate and in the layout of `form`."""
    block_scaled, activations = form.block_scaled, form.encoding.activations
    if form.gate:
        return pack_gated(weights[0], weights[1], biases, form.gate, block_scaled=block_scaled, activations=activations)
    return pack(weights, biases, block_scaled=block_scaled, activations=activations)


def stack_experts(experts: Iterable[PackedWeight], count: int) -> PackedWeight:
    """Stacks `count` weights of one form for a grouped plan, holding only one of them at a time."""
    stacked, filled = None, 0
    for expert in experts:
        if stacked is None:
            room = expert._map(lambda tensor: tensor.new_empty(count * len(tensor), *tensor.shape[1:]))
            stacked = replace(room, form=expert.form._replace(experts=count))
        if filled == count:
            raise ValueError(f"there are more than the expected {count} experts")
        place = stacked.expert(filled)
        if expert.form != place.form or [t is None for t in expert.tensors] != [t is None for t in place.tensors]:
            raise ValueError(f"expert {filled} is {expert.form}; expected {place.form}, with the first one's operands")
        for target, source in zip(place.tensors, expert.tensors, strict=True):
            if target is not None and source is not None:
                target.copy_(source)
        filled += 1
    if stacked is None or filled != count:
        raise ValueError(f"there are {filled} experts; expected {count}")
    return _finished(stacked)


def _shared_form(weights: Sequence[Weight], out_features: int, block_scaled: bool, activations: str) -> Form:
    forms = {Form(weight.encoding, weight.shape[1], out_features, block_scaled=block_scaled) for weight in weights}
    if len(forms) != 1:
        raise ValueError(f"the weights are {list(weights)}; expected at least one, and all of one encoding and K")
    if any(weight.group_index is not None for weight in weights):
        raise ValueError("a weight has act-order groups; pack its sorted_by_group(), and gather the input to match")
    if block_scaled and weights[0].format not in FP4_GROUP:
        raise ValueError(f"the weights are {list(weights)}; block_scaled is for nvfp4 and mxfp4")
    if activations not in ("bf16", "fp8"):
        raise ValueError(f"activations is {activations!r}; expected bf16 or fp8")
    if activations == "fp8" and (block_scaled or weights[0].format == "bf16"):
        raise ValueError(
            f"the weights are {list(weights)}; FP8 activations are for quantized ones, without block_scaled"
        )
    return forms.pop()._replace(encoding=weights[0].encoding._replace(for_fp8=activations == "fp8"))


def _pack(
    form: Form,
    weights: Sequence[Weight],
    biases: Sequence[Tensor | None] | None,
    join: Callable[[list[Tensor]], Tensor],
) -> PackedWeight:
    device = weights[0].device
    widths = [weight.shape[0] for weight in weights]
    biases = [None] * len(weights) if biases is None else biases
    shapes = [None if bias is None else list(bias.shape) for bias in biases]
    if len(shapes) != len(widths) or any(s not in (None, [n]) for s, n in zip(shapes, widths, strict=True)):
        raise ValueError(f"the biases have shapes {shapes}; expected one for each weight, of lengths {widths}")

    def by_row(parts: Sequence[Tensor | None], neutral: float) -> Tensor | None:
        if all(part is None for part in parts):
            return None
        filled = [
            torch.full((n,), neutral, dtype=torch.float32) if p is None else p.detach()
            for p, n in zip(parts, widths, strict=True)
        ]
        return _pad_to(join([part.to(device, torch.float32) for part in filled]), form.rows).contiguous()

    recoded = [(block_scaled_layout.recode if form.block_scaled else recode)(weight) for weight in weights]
    if form.encoding.for_fp8:
        recoded = [to_fp8(part, form.encoding) for part in recoded]
    scales = [part.scales for part in recoded if part.scales is not None]
    operands = _laid_out(form, join([part.codes for part in recoded]), join(scales) if scales else None)
    column_scale = by_row([part.column_scale for part in recoded], 1.0)
    return _finished(PackedWeight(form, *operands, column_scale, by_row(biases, 0.0)))


def _laid_out(form: Form, codes: Tensor, scales: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Recoded, row-major codes and scales, padded and in the form's layout."""
    encoding, rows = form.encoding, form.rows
    if encoding.format == "bf16":
        return _aligned(_pad_to(codes, rows, form.columns)), None
    if form.block_scaled and scales is not None:
        return _aligned(_pad_to(codes, rows)), block_scaled_layout.swizzle(_pad_to(scales, rows))
    if scales is not None:
        scales = layout.tile_scales(_pad_to(scales, rows, form.records * encoding.scale_bytes), encoding)
    return layout.tile_codes(_pad_to(codes, rows, form.columns * encoding.code_bits // 8), encoding), scales


def _aligned(codes: Tensor) -> Tensor:
    """TMA reads from addresses that are multiples of 16."""
    codes = codes.contiguous()
    return codes.clone() if codes.data_ptr() % 16 else codes


def _pad_to(tensor: Tensor, *sizes: int) -> Tensor:
    """Zeros after the first axes. Zero codes and scales dequantize to zero in every format."""
    missing = [size - have for size, have in zip(sizes, tensor.shape, strict=False)] + [0] * (tensor.dim() - len(sizes))
    return pad(tensor, [side for amount in reversed(missing) for side in (0, amount)]) if any(missing) else tensor


def _finished(packed: PackedWeight) -> PackedWeight:
    """Waits for the writes to the weight: under PDL, a plan reads it before earlier kernels have finished."""
    if packed.codes.is_cuda:
        torch.cuda.current_stream(packed.device).synchronize()
    return packed
