import pytest
import torch
from model_support import error

from mirgemm.model.kernels.drafting import convolve_block, copy_rows


def test_rows_are_copied_between_strided_tensors_and_nothing_else_is_written(device):
    x, out = torch.randn(5, 1200).bfloat16().to(device)[:, 3:1103], torch.zeros(5, 3, 1100).bfloat16().to(device)
    copy_rows(out[:, 0], x)
    copy_rows(out[:2, 2], x, torch.tensor([4, 1], dtype=torch.int32, device=device))
    assert torch.equal(out[:, 0], x) and torch.equal(out[:2, 2], x[[4, 1]])
    assert not out[:, 1].any() and not out[2:, 2].any()


@pytest.mark.parametrize("add", [False, True])
def test_a_convolution_stays_within_each_block(device, add):
    x, out, predicted = (torch.randn(8, *shape).bfloat16().to(device) for shape in ([1056], [1056], [2, 3, 66]))
    x[4] = torch.nan  # a block of its own
    starts = torch.tensor([0, 4, 5, 5, 8], dtype=torch.int32, device=device)
    arguments = x, torch.randn(3, 1056).to(device), predicted[:, 1], starts, add
    got, want = (operation(out.clone(), *arguments) for operation in (convolve_block, convolve_block.reference))
    real = [0, 1, 2, 3, 5, 6, 7]
    assert error(got[real], want[real]) < 4e-3
