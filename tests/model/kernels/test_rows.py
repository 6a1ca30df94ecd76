import pytest
import torch
from model_support import error

from cutlass_plans.weights.encoding import Gate
from mirgemm.model.kernels.rows import Norm, activate, add_normed, embed, multiply_by_gate, soft_cap


def test_embed(device):
    table = torch.randn(50, 1100, device=device).bfloat16()
    tokens = torch.tensor([49, 0, 7, 7], dtype=torch.int32, device=device)
    assert torch.equal(embed(table, tokens, 11.3125), embed.reference(table, tokens, 11.3125))


@pytest.mark.parametrize("width", [576, 8200])
def test_add_normed(device, width):
    hidden, x = torch.randn(2, 3, width, device=device).bfloat16()
    norm = Norm(torch.randn(width).to(device), 1e-5)
    want = add_normed.reference(hidden.clone(), x, norm, 0.7)
    hidden = hidden.clone()
    assert add_normed(hidden, x, norm, 0.7) is hidden
    assert error(hidden, want) < 1e-3


def test_soft_cap_keeps_to_its_columns_and_never_overflows(device):
    room = torch.randn(3, 1300, device=device) * 20
    room[0, :2] = torch.tensor([1e30, -1e30])
    want = room.clone()
    soft_cap.reference(want[:, :1201], 30.0)
    soft_cap(room[:, :1201], 30.0)
    torch.testing.assert_close(room, want, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("gate", [Gate.SILU, Gate.GELU, Gate.clamped()])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-3), (torch.float32, 1e-5)])
def test_activate(device, gate, dtype, tolerance):
    g, u = torch.randn(2, 3, 1100, device=device) * 6
    assert error(activate(g, u, gate, dtype), activate.reference(g, u, gate, dtype)) < tolerance


@pytest.mark.parametrize("activation", [None, Gate.GELU])
def test_multiply_by_a_gate_that_lies_between_other_features(device, activation):
    x = torch.randn(3, 1504, device=device).bfloat16()[:, :1080]
    gate = (torch.randn(3, 9, 2, 120, device=device) * 6).bfloat16()[:, :, 1]
    assert error(multiply_by_gate(x, gate, activation), multiply_by_gate.reference(x, gate, activation)) < 1e-3
