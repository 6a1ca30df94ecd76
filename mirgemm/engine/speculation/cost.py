"""An estimate of a forward pass's time, in the bytes that the GPU could read in it. Only ratios of these are used.

It comes from the shapes and not from a clock, so that the same call is batched the same way every time.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mirgemm.model.cache import PAGE_TOKENS, PageGroup, State
from mirgemm.model.projection_spec import ProjectionSpec

# Fitted to an H100's steps and rounds at batch 1, 8 and 64.
_PRODUCTS_FOR_A_BYTE = 145  # that add as much to a GEMM's time as one more byte to read
_FP8_GAIN = 1.5  # with FP8 inputs
_HOST_WAIT = 1e9
ROUND_OVERHEAD = 1.08  # a round's attention takes more launches


@dataclass(frozen=True)
class Cost:
    dense_bytes: int
    expert_bytes: int
    expert_share: float  # that one row reads
    products: float  # of one row, as if in BF16

    @staticmethod
    def of(projections: Iterable[ProjectionSpec]) -> "Cost":
        dense, experts, share, products = 0, 0, 1.0, 0.0
        for each in projections:
            gain = _FP8_GAIN if each.schemes.in_memory(each.matrices[0]).encoding.for_fp8 else 1
            products += each.top_k * sum(math.prod(matrix.shape) for matrix in each.matrices) / gain
            if count := each.matrices[0].experts:
                experts, share = experts + each.nbytes, each.top_k / count
            else:
                dense += each.nbytes
        return Cost(dense, experts, share, products)

    def __call__(self, rows: int) -> float:
        read = self.dense_bytes + self.expert_bytes * (1 - (1 - self.expert_share) ** rows)
        return read + rows * self.products / _PRODUCTS_FOR_A_BYTE


def waiting_cost(plain: float) -> float:
    """Of a round that the host waits for. A small model's `plain` cost lacks its launches, so it bounds this one."""
    return min(_HOST_WAIT, plain / 4)


def cache_cost(groups: Sequence[PageGroup], length: float, verifies: bool = False) -> float:
    """Of one sequence, whatever its rows. A state is read and written, and a round reads it once more."""
    return sum(
        group.layers
        * group.kind.nbytes
        * (2 + verifies if isinstance(group.kind, State) else min(length, group.kind.window or length) / PAGE_TOKENS)
        for group in groups
    )
