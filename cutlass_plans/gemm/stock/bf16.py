"""CUTLASS's BF16 kernel for Hopper, a candidate for many tokens."""

import torch

from ...weights.packing import Form
from .kernel import StockKernel

KERNEL = StockKernel("bf16", "sm_90a", (128, 256, 64), cluster=2)


def fits(form: Form, out_dtype: torch.dtype) -> bool:
    """Its epilogue has no gate, and stores BF16 by TMA, in rows of whole 16 bytes."""
    plain = form.encoding.format == "bf16" and not form.gate and not form.experts
    return plain and out_dtype == torch.bfloat16 and form.out_features % 8 == 0 and form.in_features % 8 == 0
