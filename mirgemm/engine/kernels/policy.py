"""A request's sampling policy as the kernels read it: one row of eight 32-bit words."""

import math

import numpy as np
from torch import Tensor

from mirgemm.sampling_params import SamplingParams

POLICY = np.dtype(
    [
        ("seed", "<u8"),
        ("position", "<i4"),  # of the token to draw
        ("top_k", "<i4"),  # 0 is off
        ("scale", "<f4"),  # 1 / temperature; 0 is greedy
        ("top_p", "<f4"),
        ("min_p_gap", "<f4"),  # how far below the largest logit min-p cuts
        ("filters", "<i4"),  # whether any of the three is on
    ]
)

POSITION_WORD, SCALE_WORD = 2, 4

_GREEDY_BELOW = 1e-5
_HOTTEST = 1e30  # its reciprocal is still a float32 above 0


def pack_policy(params: SamplingParams, seed: int, vocab_size: int) -> bytes:
    if params.temperature < _GREEDY_BELOW:
        return np.zeros((), POLICY).tobytes()
    temperature = min(params.temperature, _HOTTEST)
    top_k = params.top_k if 0 < params.top_k < vocab_size else 0
    gap = -temperature * math.log(params.min_p) if params.min_p else math.inf
    filters = bool(top_k or params.top_p < 1 or params.min_p)
    return np.array((seed, 0, top_k, 1 / temperature, params.top_p, gap, filters), POLICY).tobytes()


def needs_cutoff(table: np.ndarray) -> bool:
    return bool(table["filters"].any())


def read_policies(policies: Tensor) -> np.ndarray:
    """For the references: the records in an int32 [rows, 8] tensor."""
    return policies.cpu().numpy().view(POLICY)[:, 0]
