import torch

from cutlass_plans import quantize
from mirgemm.model.kernels.nvfp4 import quantize_nvfp4


def test_the_kernel_leaves_each_block_the_error_that_the_reference_does(device):
    rows = torch.logspace(0, -7, 37)[:, None]  # down to blocks whose scales are subnormal, or would be zero
    weight = (torch.randn(37, 208) * rows).bfloat16()
    weight[3, :16] = 0
    ours, theirs = quantize_nvfp4(weight.to(device)).to("cpu"), quantize(weight, "nvfp4")
    errors = [(each.dequantize().double() - weight).view(-1, 16).norm(dim=1) for each in (ours, theirs)]
    torch.testing.assert_close(*errors, rtol=1e-5, atol=0)
    same_scale = ours.scales.view(torch.uint8) == theirs.scales.view(torch.uint8)
    assert same_scale.float().mean() > 0.9 and torch.equal(ours.row_scale, theirs.row_scale)
    assert torch.equal(*(each.codes.unflatten(1, (-1, 8))[same_scale] for each in (ours, theirs)))
