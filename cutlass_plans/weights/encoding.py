"""How a packed weight is encoded, and the gate that an epilogue may apply.

Both are tuples, not dataclasses: every call hashes them to find its plan.
"""

import math
from typing import ClassVar, Literal, NamedTuple, get_args

from .formats import FORMATS, INT4_GROUPS

ZeroPoints = Literal["none", "integer", "float"]

TILE_ROWS = 16  # rows of one tensor-core A fragment
K_BLOCK = 64  # the K of one packed tile, and one 128-byte swizzled row of BF16


class Encoding(NamedTuple):
    """What a kernel is compiled for: one of `FORMATS` and, for INT4 alone, its group size and kind of zero points."""

    format: str
    group_size: int = 0
    zero_points: ZeroPoints = "none"
    for_fp8: bool = False  # recoded and laid out for FP8 tensor cores: see `fp8_recoding.py` and `layout.py`

    @staticmethod
    def int4(group_size: int, in_features: int, zero_points: ZeroPoints = "none") -> "Encoding":
        """A longer group, or a whole row, runs as the longest compiled group that it can be cut into."""
        for compiled in INT4_GROUPS:
            if group_size % compiled == 0 or group_size >= in_features:
                return Encoding("int4", compiled, zero_points)
        raise ValueError(f"group_size is {group_size}; expected a multiple of 32, or a whole row ({in_features})")

    @property
    def name(self) -> str:
        zero_points = {"none": "", "integer": "z", "float": "f"}[self.zero_points]
        return self.format + f"g{self.group_size}{zero_points}" * (self.format == "int4") + "_for_fp8" * self.for_fp8

    @property
    def activations(self) -> str:
        """What `pack` is told, to give this encoding."""
        return "fp8" if self.for_fp8 else "bf16"

    @property
    def element(self) -> str:
        """The type of a code, by its name in CUTLASS's `DataType`."""
        return FORMATS[self.format].element

    @property
    def policy(self) -> str:
        """The C++ type that dequantizes it."""
        arguments = f"<{self.group_size}, ZeroPoints::{self.zero_points.title()}>" if self.group_size else ""
        return FORMATS[self.format].policy + "ForFp8" * self.for_fp8 + arguments

    @property
    def code_bits(self) -> int:
        return FORMATS[self.format].code_bits

    @property
    def group(self) -> int:
        """The inputs that share a scale, in any format; 0 if it has no groups."""
        return self.group_size or FORMATS[self.format].group

    @property
    def scale_span(self) -> int:
        """The K that one record of scales covers. A lane loads a whole record for each K block."""
        return max(K_BLOCK, self.group)

    @property
    def scale_bytes(self) -> int:
        """Bytes of one row's scales and zero points in one record."""
        fields = 1 if self.zero_points == "none" else 2
        return self.group and self.scale_span // self.group * fields * FORMATS[self.format].packed_scale_bytes

    @property
    def bytes_per_weight(self) -> float:
        return self.code_bits / 8 + self.scale_bytes / self.scale_span


ENCODINGS = (
    *(Encoding(format) for format in FORMATS if format != "int4"),
    *(Encoding("int4", group, zero_points) for group in INT4_GROUPS for zero_points in get_args(ZeroPoints)),
)
FP8_ENCODINGS = tuple(encoding._replace(for_fp8=True) for encoding in ENCODINGS if encoding.format != "bf16")
ENCODINGS_BY_NAME = {encoding.name: encoding for encoding in (*ENCODINGS, *FP8_ENCODINGS)}


class _GateConstants(NamedTuple):
    linear: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    offset: float = 0.0


class Gate(_GateConstants):
    """`g * sigmoid(linear * g + cubic * g^3) * (clamp(up, -limit, limit) + offset)`, with `g = min(gate, limit)`.

    One formula covers SiLU, GELU's tanh form and gpt-oss's clamped SwiGLU, so that they share a binary.
    """

    SILU: ClassVar["Gate"]
    GELU: ClassVar["Gate"]

    @staticmethod
    def clamped(limit: float = 7.0, alpha: float = 1.702) -> "Gate":
        return Gate(linear=alpha, limit=limit, offset=1.0)


Gate.SILU = Gate()
Gate.GELU = Gate(linear=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))  # 1 + tanh(z) = 2 sigmoid(2z)


def ceil_div(size: int, unit: int) -> int:
    return -(-size // unit)


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit
