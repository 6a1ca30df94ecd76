"""Changes a packed weight's layout, for a module that changes its activations or moves to another kind of GPU."""

from dataclasses import replace

import torch

from .block_scaled import read_operand
from .fp8_recoding import from_fp8, to_fp8
from .packing import PackedWeight, finished, laid_out, pack
from .recoding import fp4_scales
from .weight import Weight


def repack(packed: PackedWeight, block_scaled: bool, for_fp8: bool = False) -> PackedWeight:
    """The same values in another layout: the block-scaled one, that for FP8 tensor cores, or the ordinary one."""
    if packed.form.block_scaled != block_scaled:
        packed = _with_fp8(packed, False)
        repacked = pack(_rows(packed), packed.bias, block_scaled=block_scaled)
        packed = replace(repacked, form=packed.form._replace(block_scaled=block_scaled))
    return _with_fp8(packed, for_fp8)


def _with_fp8(packed: PackedWeight, for_fp8: bool) -> PackedWeight:
    if packed.form.encoding.for_fp8 == for_fp8:
        return packed
    form = packed.form._replace(encoding=packed.form.encoding._replace(for_fp8=for_fp8))
    assert not form.experts and not form.block_scaled and form.encoding.format != "bf16"
    codes, scales, column_scale = (to_fp8 if for_fp8 else from_fp8)(packed.untiled(), form.encoding)
    return finished(PackedWeight(form, *laid_out(form, codes, scales), column_scale, packed.bias))


def _rows(packed: PackedWeight) -> Weight:
    """The packed rows, in their order and with their padding."""
    form, encoding = packed.form, packed.form.encoding
    assert packed.scales is not None and packed.column_scale is not None and not form.experts
    if form.block_scaled:
        return replace(read_operand(encoding.format, packed.codes, packed.scales), row_scale=packed.column_scale)
    codes, scales, _ = packed.untiled()
    assert scales is not None
    codes, scales = codes[:, : form.in_features // 2], scales[:, : form.in_features // encoding.group]
    if encoding.format == "nvfp4":
        e4m3 = (fp4_scales(scales, "nvfp4") * 2.0**7).to(torch.float8_e4m3fn)
        return Weight("nvfp4", codes, e4m3, row_scale=packed.column_scale * 2.0**-7)
    # A recoded exponent also makes up for codes that are worth 2^-126 of their value. These codes are whole.
    return Weight("mxfp4", codes, scales.clamp(min=126) - 126, row_scale=packed.column_scale)
