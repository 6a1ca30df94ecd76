"""One small call of each of the engine's kernels, for the trial of their binaries."""

import numpy as np
import torch
from torch import Tensor

from mirgemm.engine.kernels.blocks import BLOCK
from mirgemm.engine.kernels.draw import draw
from mirgemm.engine.kernels.edits import bias, mask, penalize
from mirgemm.engine.kernels.filters import cutoffs
from mirgemm.engine.kernels.policy import pack_policy
from mirgemm.engine.kernels.score import score
from mirgemm.engine.kernels.unpack import BatchBuffers, unpack
from mirgemm.sampling_params import SamplingParams

_VOCABULARY = 2 * BLOCK + 64
_POLICIES = (
    SamplingParams(temperature=0),
    SamplingParams(temperature=0.7),
    SamplingParams(top_k=40, top_p=0.9, min_p=0.01),
)


def exercise(device: torch.device) -> None:
    def integers(values: object) -> Tensor:
        return torch.from_numpy(np.array(values, np.int32)).to(device)

    rows, generator = len(_POLICIES), np.random.default_rng(0)
    # The edits get small logits, or a change of a few would be lost among the rest.
    few = torch.from_numpy(generator.standard_normal((rows, 32), np.float32)).to(device)
    bias(few, integers([[1, 5, np.float32(9).view(np.int32)], [2, 0, np.float32(-9).view(np.int32)]]))
    penalties = torch.tensor([[3.0, 2.0, 1.0]], dtype=torch.float32).to(device)
    penalize(few, integers([0, 9, 7]), integers([[2, 0, 3, 2]]), penalties, integers([[4, 9, 30], [0, 1, 5]]))

    logits = torch.from_numpy(3 * generator.standard_normal((rows, _VOCABULARY), np.float32)).to(device)
    mask(logits, integers([1]), integers(generator.integers(-(2**31), 2**31, (1, _VOCABULARY // 32))))
    packed = b"".join(pack_policy(policy, 1, _VOCABULARY) for policy in _POLICIES)
    policies, sampled, tokens = integers(np.frombuffer(packed, np.int32).reshape(rows, -1)), *integers([[0] * rows] * 2)
    draw(logits, policies, cutoffs(logits, policies), sampled, tokens)
    score(logits, tokens, integers([3] * rows), logits.new_zeros(rows, 3), tokens.new_zeros(rows, 3))

    # Two sequences, with 3 new tokens and with one that was just drawn: see `unpack` for the parts.
    message = integers([0, 3, 4, *(3, 18), *(0, 0), *(14, 15, 17), *(5, 6, 7, ~1), *(4, 2, 9), *(0, 2)])
    unpack(message, sampled, BatchBuffers.empty(1, 2, 4, 2, device), 2, 3, integers([0, 1, 0]))
