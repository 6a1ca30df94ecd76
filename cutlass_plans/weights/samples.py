"""Random weights of every encoding, for checks and benchmarks."""

from functools import partial

import torch

from .encoding import Encoding, ceil_div
from .formats import FORMATS
from .packing import Form, PackedWeight, pack_as, stack_experts
from .weight import Weight


def random_weight(
    encoding: Encoding, n: int, k: int, device: torch.device | str = "cpu", generator: torch.Generator | None = None
) -> Weight:
    """Its outputs for Gaussian inputs are about 1. An INT4 group that does not divide K becomes the whole row."""
    format = FORMATS[encoding.format]
    rand, randn = (partial(draw, generator=generator, dtype=torch.float32) for draw in (torch.rand, torch.randn))
    with torch.device(device):
        row_scale = (rand(n) + 0.5) * k**-0.5
        if format.code_bits == 4:
            codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, generator=generator)
        else:
            codes = randn(n, k).to(format.code_type)
        if not format.scale_types:
            return Weight(encoding.format, codes, row_scale=row_scale)
        shape, zeros = (n, 1 if k % encoding.group and not format.group else ceil_div(k, encoding.group)), None
        if format.scale_types[0] == torch.uint8:
            scales = torch.randint(123, 127, shape, dtype=torch.uint8, generator=generator)
        else:
            scales = (rand(shape) / 2).to(format.scale_types[0])
        if encoding.zero_points != "none":
            zeros = 15 * rand(shape)
            zeros = zeros if encoding.zero_points == "float" else zeros.round().byte()
        return Weight(encoding.format, codes, scales, zeros, row_scale)


def random_packed(
    form: Form, device: torch.device | str = "cpu", generator: torch.Generator | None = None
) -> PackedWeight:
    """A weight of that form, with a bias."""
    if form.experts:
        one = form._replace(experts=0)
        return stack_experts((random_packed(one, device, generator) for _ in range(form.experts)), form.experts)
    draw = partial(random_weight, form.encoding, form.out_features, form.in_features, device, generator)
    biases = list(torch.randn(2, form.out_features, generator=generator, device=device))
    weights = [draw(), draw()] if form.gate else [draw()]
    return pack_as(form, weights, biases[: len(weights)])
