"""Random weights of every encoding, for checks and benchmarks."""

import torch

from .encoding import Encoding, ceil_div
from .packing import Form, PackedWeight, pack, pack_gated, stack_experts
from .weight import FP4_GROUP, Weight


def random_weight(encoding: Encoding, n: int, k: int, device: torch.device | str = "cpu") -> Weight:
    """Its products with Gaussian inputs are about 1. An INT4 group that does not divide K becomes the whole row."""
    with torch.device(device):
        row_scale = (torch.rand(n) + 0.5) * k**-0.5
        if encoding.format in ("bf16", "fp8"):
            dtype = torch.bfloat16 if encoding.format == "bf16" else torch.float8_e4m3fn
            return Weight(encoding.format, torch.randn(n, k).to(dtype), row_scale=row_scale)
        group = FP4_GROUP.get(encoding.format, encoding.group_size)
        codes = torch.randint(256, (n, k // 2), dtype=torch.uint8)
        shape, zeros = (n, 1 if k % group else ceil_div(k, group)), None
        if encoding.format == "mxfp4":
            scales = torch.randint(123, 127, shape, dtype=torch.uint8)
        else:
            scales = (torch.rand(shape) / 2).to(torch.float8_e4m3fn if encoding.format == "nvfp4" else torch.bfloat16)
        if encoding.zero_points != "none":
            zeros = 15 * torch.rand(shape)
            zeros = zeros if encoding.zero_points == "float" else zeros.round().byte()
        return Weight(encoding.format, codes, scales, zeros, row_scale)


def random_packed(form: Form, device: torch.device | str = "cpu") -> PackedWeight:
    """A weight of that form, with a bias."""
    if form.experts:
        one = form._replace(experts=0)
        return stack_experts((random_packed(one, device) for _ in range(form.experts)), form.experts)
    gate, up = (random_weight(form.encoding, form.out_features, form.in_features, device) for _ in range(2))
    biases = list(torch.randn(2, form.out_features))
    return pack_gated(gate, up, biases, form.gate) if form.gate else pack(gate, biases[0])
