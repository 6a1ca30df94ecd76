"""The input of FP8 tensor cores: E4M3 codes, and a float32 scale for each token.

A token's codes are padded with zeros to a multiple of 128. Within each 64 they are in the order in which a lane holds
the weight (`weights/layout.py`): place `32j + 16h + 4t + i` has k = `16t + 8j + 2i + h`.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..weights.packing import Form
from .spec import FP8_COLUMNS, QuantizedInput

_FEW_TOKENS = 16  # up to here a GEMM only waits for its weight, and quantizing the input would be one more launch
_FEW_FOR_AN_EXPERT = 8


def best_input_format(form: Form, tokens: int, deterministic: bool = False) -> str:
    """The format in which to give that many tokens to such a weight. With experts, `tokens` counts those of all."""
    few = tokens <= max(_FEW_TOKENS, _FEW_FOR_AN_EXPERT * form.experts)
    return "bf16" if form.encoding.for_fp8 and few and not deterministic else form.input_format


def quantize_fp8(x: Tensor) -> QuantizedInput:
    """The reference of every kernel that writes FP8 inputs."""
    x = x.float()
    scales = x.abs().amax(1).clamp(min=2.0**-100) * (1 / 448)
    values = pad(x * scales.reciprocal()[:, None], (0, -x.shape[1] % FP8_COLUMNS)).clamp(-448, 448)
    codes = values.to(torch.float8_e4m3fn).view(torch.uint8)
    return QuantizedInput("fp8", codes.unflatten(1, (-1, 4, 2, 4, 2)).permute(0, 1, 3, 5, 2, 4).flatten(1), scales)


def fp8_values(x: QuantizedInput, in_features: int) -> Tensor:
    """The float32 [tokens, K] that the codes stand for, without their scales."""
    codes = x.codes.unflatten(1, (-1, 2, 2, 4, 4)).permute(0, 1, 4, 2, 5, 3).flatten(1)
    return codes[:, :in_features].view(torch.float8_e4m3fn).float()
