"""An FP4 weight as Blackwell's tensor cores read it. It stands in for the packed weight, so it is in memory once."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ...weights import layout
from ...weights.packing import Form, PackedWeight, pack
from ...weights.weight import FP4_GROUP, Weight
from .scale_layout import swizzle, unswizzle


@dataclass(frozen=True, eq=False)
class BlockScaledWeight:
    """Its rows are the packed weight's, in the same order."""

    form: Form
    codes: Tensor = field(repr=False)  # uint8 [rows, K / 2], row-major
    scales: Tensor = field(repr=False)  # the swizzled bytes of unsigned E4M3 (NVFP4) or of E8M0 (MXFP4)
    column_scale: Tensor = field(repr=False)
    bias: Tensor | None = field(repr=False)

    @staticmethod
    def of(packed: PackedWeight) -> "BlockScaledWeight":
        """Undoes the tiling, and what `recoding.py` did to the scales."""
        form, encoding = packed.form, packed.form.encoding
        if encoding.format not in FP4_GROUP or form.experts:
            raise ValueError(f"the weight is {form}; expected one matrix of nvfp4 or mxfp4")
        assert packed.scales is not None and packed.column_scale is not None
        codes = layout.untile_codes(packed.codes, encoding)[:, : form.in_features // 2].contiguous()
        scales = layout.untile_scales(packed.scales, encoding)[:, : form.in_features // FP4_GROUP[encoding.format]]
        if encoding.format == "nvfp4":
            times_2_119 = ((scales.short() << 4) | 0x7000).view(torch.bfloat16)
            scales = (times_2_119 * 2.0**-119).to(torch.float8_e4m3fn).view(torch.uint8)
            column_scale = packed.column_scale * 2.0**-7
        else:
            # These codes are not worth 2^-126 of their value, so the scales need not make up for it.
            scales, column_scale = scales.clamp(min=126) - 126, packed.column_scale
        return BlockScaledWeight(form, codes, swizzle(scales), column_scale, packed.bias)

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        return self.codes, self.scales, self.column_scale, self.bias

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors if tensor is not None)

    def packed(self) -> PackedWeight:
        """The inverse of `of`."""
        rows = replace(read_operand(self.form, self.codes, self.scales), row_scale=self.column_scale)
        return replace(pack(rows, self.bias), form=self.form)


def read_operand(form: Form, codes: Tensor, scales: Tensor) -> Weight:
    """The matrix that an operand's codes and swizzled scales stand for."""
    format = form.encoding.format
    by_row = unswizzle(scales, len(codes), form.in_features // FP4_GROUP[format]).contiguous()
    return Weight(format, codes, by_row.view(torch.float8_e4m3fn) if format == "nvfp4" else by_row)
