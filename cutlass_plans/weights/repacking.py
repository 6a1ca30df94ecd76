"""Changes a packed FP4 weight's layout, for a module that moves between a GPU with FP4 tensor cores and any other."""

from dataclasses import replace

import torch

from . import layout
from .block_scaled import read_operand
from .packing import PackedWeight, pack
from .recoding import fp4_scales
from .weight import Weight


def repack(packed: PackedWeight, block_scaled: bool) -> PackedWeight:
    """The same values, in the block-scaled layout or in that of our kernels."""
    if packed.form.block_scaled == block_scaled:
        return packed
    repacked = pack(_rows(packed), packed.bias, block_scaled=block_scaled)
    return replace(repacked, form=packed.form._replace(block_scaled=block_scaled))


def _rows(packed: PackedWeight) -> Weight:
    """The packed rows, in their order and with their padding."""
    form, encoding = packed.form, packed.form.encoding
    assert packed.scales is not None and packed.column_scale is not None and not form.experts
    if form.block_scaled:
        return replace(read_operand(encoding.format, packed.codes, packed.scales), row_scale=packed.column_scale)
    codes = layout.untile_codes(packed.codes, encoding)[:, : form.in_features // 2]
    scales = layout.untile_scales(packed.scales, encoding)[:, : form.in_features // encoding.group]
    if encoding.format == "nvfp4":
        e4m3 = (fp4_scales(scales, "nvfp4") * 2.0**7).to(torch.float8_e4m3fn)
        return Weight("nvfp4", codes, e4m3, row_scale=packed.column_scale * 2.0**-7)
    # A recoded exponent also makes up for codes that are worth 2^-126 of their value. These codes are whole.
    return Weight("mxfp4", codes, scales.clamp(min=126) - 126, row_scale=packed.column_scale)
